"""A cohort that SQL makes from a site's tables."""
