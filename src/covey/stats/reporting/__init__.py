"""The report of a study, for a clinician."""
