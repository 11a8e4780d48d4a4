"""From the cells of all sources to columns, each of one type."""
