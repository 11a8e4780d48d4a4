"""What the coordinator may hear of a site's failure: its kind, in fixed words."""

import errno
import logging
import secrets
import traceback

from covey.core.errors import CoveyError, EmptyTableError, EncodingError, Refusal, SchemaError
from covey.sites import messages
from covey.sites.state import State

LOG = logging.getLogger("covey.sites")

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


def declined(state: State, request: str, error: BaseException) -> str:
    """Logs an error, and returns what the coordinator may hear of it."""
    reference, refused = secrets.token_hex(4), isinstance(error, Refusal)
    # Only the first line: those after it say in which client's data, and perhaps at what.
    reason = str(error).partition("\n")[0] if refused else kind_of_failure(error)
    facts = {"request": request, "reference": reference, "reason": reason}
    if not refused or error.__cause__:
        facts["details"] = "".join(traceback.format_exception(error))
    state.audit("refusal" if refused else "failure", **facts)
    is_explained = isinstance(error, CoveyError) and not refused and not error.__cause__
    details = str(error) if is_explained else facts.get("details", "")
    lines = [f"Declined, reference {reference}: {reason}", *details.split("\n")]
    LOG.warning("\n".join(map(messages.printable, filter(None, lines))))
    return f"{reason} (reference {reference} in its audit log)"
