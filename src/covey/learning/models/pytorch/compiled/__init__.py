"""The compiled engine: a PyTorch module, its loss and its optimiser as JAX code."""
