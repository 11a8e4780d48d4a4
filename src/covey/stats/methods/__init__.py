"""A file for each method. Its class has the settings, and `covey.stats` has its call."""
