"""The study that all parties approve: its folder, its program, and how it is made and amended."""
