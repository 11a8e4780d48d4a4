"""An analysis plan: reading it, running it, and mock data for it."""
