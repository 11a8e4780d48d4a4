"""What can be wrong with a run's folder."""


class RunError(ValueError):
    """The folder is no run, is in use, is damaged, or holds a run with other settings or data."""
