"""JAX code as a local computation: tracing, packing of datasets, and XLA rewrites."""
