"""Clients that train with their own Python code."""
