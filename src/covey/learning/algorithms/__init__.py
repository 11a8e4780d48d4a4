"""The built-in algorithms, one in each file. They import only what users can import."""
