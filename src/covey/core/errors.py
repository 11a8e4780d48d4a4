"""The errors of the language, and how they point at their cause."""

import traceback
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1])


class FederatedTypeError(TypeError):
    """A value does not have the type that its use requires."""


class PlacementError(FederatedTypeError):
    """A value is not in the place where it is used."""


def add_context(error: BaseException, text: str) -> None:
    """Adds a line to an error's message. Its class and traceback stay as they are."""
    if len(error.args) == 1 and error.args[0] == str(error):
        error.args = (f"{error}\n{text}",)
    else:
        error.add_note(text)


def add_user_line(error: FederatedTypeError) -> None:
    """Names, once, the innermost line of the user's code that led to `error`."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [
        frame
        for frame in frames
        if not frame.filename.startswith(_PACKAGE) and "site-packages" not in frame.filename
    ]
    if outside and not hasattr(error, "frame"):
        frame = vars(error)["frame"] = outside[-1]
        add_context(error, f"  at {frame.filename}:{frame.lineno}: {frame.line}".rstrip(": "))
