"""Answers for real sites, from sums of a fixed shape, which the sites mask."""
