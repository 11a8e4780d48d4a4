"""Models of tables: from the statistics of their columns to predictions."""
