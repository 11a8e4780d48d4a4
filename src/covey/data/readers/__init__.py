"""Readers of files and of hosted datasets."""
