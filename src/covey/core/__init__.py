"""The language: types, the IR, tracing, the operators and datasets. It needs no framework."""
