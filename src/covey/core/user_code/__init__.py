"""All that looks into the code of users: what it reaches, what it changes, and copies of it."""
