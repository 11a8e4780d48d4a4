"""Formulas and expressions: parsing, evaluating, and coding terms. None is run as Python."""
