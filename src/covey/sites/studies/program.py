"""A study's program: imports it, and finds what it defines."""

import contextlib
import functools
import importlib.util
import sys
import tempfile
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from covey.core.computation import Computation, Polymorphic
from covey.core.errors import InputTypeError, Refusal
from covey.queries import Request
from covey.sites.studies.study import PROGRAM, Study

_importing = threading.Lock()


class Program(contextlib.ExitStack):
    """Closing it takes the program off Python's path again."""

    def __init__(self, study: Study) -> None:
        super().__init__()
        self._study = study

    @functools.cached_property
    def module(self) -> ModuleType:
        """Imported from a private copy of the files that the digest covers."""
        if (main := self._study.settings["program"]) is None:
            raise Refusal(
                "The study has no program. `covey study new --program FILE` gives it one."
            )
        with _importing:
            spec = importlib.util.spec_from_file_location(Path(main).stem, self._folder / main)
            assert spec and spec.loader
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        return module

    @property
    def names(self) -> dict[str, Any]:
        """All that is public at its top level. A study without a program has nothing."""
        if self._study.settings["program"] is None:
            return {}
        return {name: value for name, value in vars(self.module).items() if name[0] != "_"}

    @property
    def computations(self) -> dict[str, Any]:
        """Its computations and processes."""
        if not self.names:
            return {}
        from covey.learning import LearningProcess  # it loads JAX, which statistics do without
        from covey.templates import IterativeProcess

        kinds = (Computation, Polymorphic, LearningProcess, IterativeProcess)
        return {name: value for name, value in self.names.items() if isinstance(value, kinds)}

    @property
    def requests(self) -> dict[str, type[Request]]:
        """The queries and views that it defines, and the built-in ones in its list `QUERIES`."""
        listed = list(self.names.get("QUERIES", ()))
        if not all(map(_is_request, listed)):
            raise InputTypeError("A program's QUERIES is a list of classes of Query or View.")
        defined = [
            value
            for value in self.names.values()
            if _is_request(value) and not value.__module__.startswith("covey.")
        ]
        return {request.name: request for request in (*listed, *defined)}

    @functools.cached_property
    def _folder(self) -> Path:
        root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="covey-study-")))
        self._study.copy_program(root)
        packages = {path.stem for path in (root / PROGRAM).iterdir() if path.suffix in ("", ".py")}
        self.callback(_put_back, packages, _take_out(packages))
        sys.path.insert(0, str(root / PROGRAM))
        self.callback(sys.path.remove, str(root / PROGRAM))
        return root / PROGRAM


def _is_request(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Request)


def _take_out(packages: set[str]) -> dict[str, ModuleType]:
    """A module of the same name as one of the program's, as from a simulation, must not serve."""
    names = [name for name in sys.modules.copy() if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _put_back(packages: set[str], modules: dict[str, ModuleType]) -> None:
    _take_out(packages)
    sys.modules.update(modules)
