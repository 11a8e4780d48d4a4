"""Keras 3 models. Keras is imported only when one is adapted."""
