"""A study with a plan: its sites answer only that, from one snapshot of their rows."""
