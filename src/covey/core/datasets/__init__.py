"""A client's data: `Dataset`, the columns behind it, and the cohort of a round."""
