"""How runtimes hold values: tensors and nested structs, from Python's values and as bytes."""
