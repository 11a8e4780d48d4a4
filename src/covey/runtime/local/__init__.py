"""The local runtime: a pool of threads, and the compiled loops that they run."""
