"""Models in JAX, Flax, Keras and PyTorch, behind the one interface that algorithms use."""
