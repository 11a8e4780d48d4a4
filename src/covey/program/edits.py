"""Refuses to resume a run whose code was edited, by the fingerprints in its note `code`.

A fingerprint also changes with the libraries that traced the code. So the note holds their
versions, and a difference that an upgrade may explain is a warning.
"""

import functools
import platform
import sys
from collections.abc import Callable, Mapping

import numpy as np

from covey.core.errors import RunError, warn
from covey.data import digest
from covey.program.fingerprint import PACKAGE, Fingerprint
from covey.program.store.folder import Folder

_NOTE = "code"


def remember(folder: Folder, parts: Mapping[str, Fingerprint]) -> None:
    found = {name: part._asdict() for name, part in parts.items()}
    folder.write_note(_NOTE, {"parts": found, "versions": _versions(), "processor": _processor()})


def refuse_edits(
    folder: Folder, parts: Mapping[str, Fingerprint], is_harmless: Callable[[str], bool]
) -> None:
    """`is_harmless(name)` may vouch for a part that differs."""
    note = folder.read_note(_NOTE)
    stored = note.get("parts", {})
    keys = Fingerprint._fields if note.get("processor") == _processor() else ("code",)
    edited = " and ".join(
        name
        for name, part in parts.items()
        if name in stored
        and any(stored[name].get(key) != getattr(part, key) for key in keys)
        and not is_harmless(name)
    )
    if not edited:
        return
    then = note.get("versions", {})
    if upgraded := [name for name, now in _versions().items() if then.get(name, now) != now]:
        warn(
            f"The run in {folder.path} began with another version of {', '.join(upgraded[:5])}, "
            f"so an edit to {edited} would go unnoticed. It resumes."
        )
        return
    raise RunError(
        f"The run in {folder.path} began with other code, or other values in it: {edited} changed."
        "\nResume it with what it began with, or train in another folder. If the change cannot "
        f"affect the results, delete {folder.path / _NOTE}.json."
    )


def _versions() -> dict[str, str]:
    """Of Python and of the packages in use. Only those that two runs share can be compared."""
    found = {"python": platform.python_version()}
    for name, module in sorted(sys.modules.copy().items()):
        version = getattr(module, "__dict__", {}).get("__version__")
        if isinstance(version, str) and name.isidentifier() and not name.startswith("_"):
            found[name] = str(version)
    return found | {"covey": _own_version()}


@functools.cache
def _own_version() -> str:
    """A hash of the source, since a checkout changes while its version number does not."""
    return digest.of_files(sorted(PACKAGE.rglob("*.py")))[:16]


def _processor() -> str:
    """NumPy's list of the vector instructions that this machine has stands for its kind."""
    features = np.show_config("dicts").get("SIMD Extensions", {}).get("found", [])
    return " ".join([platform.system(), platform.machine(), *features])
