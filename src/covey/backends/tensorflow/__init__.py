"""TensorFlow code as a local computation."""
