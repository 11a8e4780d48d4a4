"""What the coordinator may hear of a site's failure: its kind, in fixed words."""

import errno

from covey.core.errors import EmptyTableError, EncodingError, SchemaError

_KINDS: list[tuple[type[BaseException], str]] = [
    (FileNotFoundError, "Its file of data is absent."),
    (PermissionError, "It may not open a file that it needs."),
    (EmptyTableError, "Its table is empty."),
    (EncodingError, "Its file has another encoding than it was started with."),
    (UnicodeDecodeError, "Its file has another encoding than it was started with."),
    (SchemaError, "Its table does not fit the schema."),
    (MemoryError, "It ran out of memory."),
    (ImportError, "It lacks a package that the study needs."),
]
_UNKNOWN = "Its code or its data failed."


def kind_of_failure(error: BaseException | None) -> str:
    """It goes by the class of the error or of its cause, and never by a message."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return "Its disk is full."
        for kind, words in _KINDS:
            if isinstance(error, kind):
                return words
        error = error.__cause__
    return _UNKNOWN
