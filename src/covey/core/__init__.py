"""The language: types, the IR, tracing and datasets. Nothing here executes a program."""
