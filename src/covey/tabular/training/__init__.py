"""The split, the rounds and the kinds of model."""
