"""Tells a user's mistake, which gets a message, from a bug, which keeps its traceback."""

import dis
import re

REFUSED, SYSTEM = 2, 3
_WRONG_PATH = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)

# The library's messages name its arguments, and the command's should name the flags.
_FLAGS = {
    r"\w+= \((--[\w-]+)\)": r"\1",
    r"\btext=(?!\w)": "--categorical",
    r"\bnumbers=(?!\w)": "--numeric",
    r"\bdecimal=(?=')": "--decimal ",
    r"\b(client|columns|decimal|encoding|ignore|missing|select)=(?!\w)": r"--\1",
}


def exit_code(error: Exception) -> int | None:
    """The code to exit with, or None for a bug."""
    if isinstance(error, _WRONG_PATH):
        return REFUSED
    if isinstance(error, OSError | MemoryError):
        return SYSTEM
    refusal = isinstance(error, ValueError | ImportError | OverflowError)
    return REFUSED if refusal and _raised_by_covey(error) else None


def describe(error: Exception) -> str:
    message = str(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}."
    elif isinstance(error, MemoryError):
        message = "There is not enough memory. Read fewer columns with --select."
    return "\n".join([message, *getattr(error, "__notes__", ())])


def with_flags(message: str) -> str:
    for argument, flag in _FLAGS.items():
        message = re.sub(argument, flag, message)
    return message


def _raised_by_covey(error: Exception) -> bool:
    """Whether it comes from a `raise` of ours, and not from a call that went wrong."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    frame = last.tb_frame
    ours = frame.f_globals.get("__name__", "").startswith("covey.")
    return ours and dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
