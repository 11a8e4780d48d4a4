"""Runs a stage's clients in one process. Ray's workers use all of it but the thread pool."""
