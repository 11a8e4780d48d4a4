"""Refuses to resume a run whose code was edited, by the fingerprints in its note `code`.

A fingerprint also changes with the libraries that traced the code, so the note holds their
versions. A difference that an upgrade may explain is a warning, as is one in code that failed.
"""

import contextlib
import dataclasses
import functools
import platform
import sys
import traceback
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from covey.core.computation import Computation
from covey.core.errors import RunError, warn
from covey.data import digest
from covey.data.client_data import ClientData
from covey.formats.records import Record
from covey.program.accounting import round_of
from covey.program.fingerprint import PACKAGE, Fingerprint, fingerprint
from covey.program.journal import Progress
from covey.program.loop import Loop
from covey.program.store.folder import Folder

_NOTE, _ROWS = "code", "the rows of"
_START, _ROUND, _EVALUATE = "the process's initialize", "the process's round", "evaluate"
_DATA, _EVAL_DATA = "the preprocessing of data", "the preprocessing of eval_data"


@dataclasses.dataclass
class Guard:
    """Watches over the code of one call of `train`. As a context, it notes which part failed."""

    folder: Folder
    loop: Loop
    evaluate: Any
    eval_data: ClientData | None
    _note: dict[str, Any] | None = None

    def check(self, reached: Progress, history: list[Record]) -> None:
        """Compares the code with that of the rounds that are done, and stores it."""
        parts = self._fingerprints()
        if reached.round:
            note = self.folder.read_note(_NOTE)
            stored = note.get("parts", {})
            keys = Fingerprint._fields if note.get("processor") == _processor() else ("code",)
            edited = [
                name
                for name, part in parts.items()
                if any(stored.get(name, part).get(key) != part[key] for key in keys)
                and not (name == _EVALUATE and self._measures_the_same(reached, history))
            ]
            if rows := [name for name in edited if name.startswith(_ROWS)]:
                raise RunError(
                    f"The run in {self.folder.path} began with other data: {rows[0]} changed. "
                    "Have the site restore them, or train in another folder."
                )
            if edited:
                self._object_to(edited, note)
            parts = {n: part for n, part in stored.items() if n.startswith(_ROWS)} | parts
        self._note = {"parts": parts, "versions": _versions(), "processor": _processor()}
        self.folder.write_note(_NOTE, self._note)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: Any) -> None:
        within = {frame.f_code for frame, _ in traceback.walk_tb(trace)}
        failed: Iterable[str] = ()
        if isinstance(error, Exception) and Loop.evaluation.__code__ in within:
            failed = _EVALUATE, _EVAL_DATA
        elif Loop.next.__code__ in within and (
            isinstance(error, Exception) or round_of(self.loop.process) is None
        ):  # plain Python may raise even an interrupt itself
            failed = _ROUND, _DATA
        if failed and self._note:
            with contextlib.suppress(OSError):
                self.folder.write_note(_NOTE, {**self._note, "failed": failed})

    def _fingerprints(self) -> dict[str, dict[str, str]]:
        process = self.loop.process
        own = getattr(process, "client_state", None)
        parts = {
            _START: fingerprint(getattr(process, "initialize_server", process.initialize), own),
            _ROUND: fingerprint(round_of(process) or process.next),
            _EVALUATE: fingerprint(self.evaluate),
        }
        if attack := self.loop.attack:
            parts["the attack"] = fingerprint(attack.attack.poison, attack.attack.triggered)
        if functions := list(filter(callable, getattr(process, "given", {}).values())):
            parts["the function for the local work"] = fingerprint(*functions)
        for name, data in ((_DATA, self.loop.data), (_EVAL_DATA, self.eval_data)):
            parts[name] = Fingerprint(((data and data._function_digest) or "")[:16], "")
            for site, mark in (data._marks() if data else {}).items():
                parts[f"{_ROWS} {site} in {name.split()[-1]}"] = Fingerprint(mark, "")
        return {name: part._asdict() for name, part in parts.items()}

    def _measures_the_same(self, reached: Progress, history: list[Record]) -> bool:
        """A Python `evaluate` may differ only in what it prints, say."""
        if isinstance(self.evaluate, Computation) or "eval" not in history[-1]:
            return not any("eval" in record for record in history)
        return self.loop.evaluation(reached.state, reached.round)["eval"] == history[-1]["eval"]

    def _object_to(self, edited: list[str], note: dict[str, Any]) -> None:
        run, what = f"The run in {self.folder.path}", " and ".join(edited)
        then = note.get("versions", {})
        if upgraded := [name for name, now in _versions().items() if then.get(name, now) != now]:
            warn(
                f"{run} began with another version of {', '.join(upgraded[:5])}, so an edit to "
                f"{what} would go unnoticed. It resumes."
            )
        elif set(edited) <= set(note.get("failed", ())):
            warn(
                f"{run} was interrupted or failed, and {what} has changed since. Its earlier "
                "rounds stay as they are."
            )
        else:
            raise RunError(
                f"{run} began with other code, or other values in it: {what} changed.\n"
                "Resume it with what it began with, or train in another folder. If the change "
                f"cannot affect the results, delete {self.folder.path / _NOTE}.json."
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
