"""Reads tables. `read_table` is the way in, and the only part that loads without Arrow."""
