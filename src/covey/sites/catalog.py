"""What may run in a study: its program's computations and the built-in questions, by name."""

import contextlib
import functools
import importlib
import importlib.util
import json
import sys
import tempfile
import threading
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from covey.core.computation import Computation, Polymorphic
from covey.core.errors import Refusal
from covey.core.types import to_type
from covey.data import built_ins
from covey.data.client_data import ClientData
from covey.learning import LearningProcess
from covey.learning.evaluation import Evaluation
from covey.sites.messages import checked, parse, quoted
from covey.sites.study import PROGRAM, Study
from covey.templates import IterativeProcess

_WITH_BUILT_INS = (
    "analytics",
    "stats.baseline",
    "stats.hazards",
    "stats.linear",
    "tabular.describing",
    "tabular.model",
    "tabular.training",
)
_NAMES = (
    {"program": str},
    {"program": str, "with": str},
    {"program": str, "parameter": str, "spread": ([(str, None)], None)},
    {"question": str, "arguments": str},
)
_importing = threading.Lock()


class Entry(NamedTuple):
    """`name` is JSON by which a site finds the computation. It may upload in the clear if the study
    lists `clear`."""

    computation: Computation
    name: str
    title: str
    clear: str | None


class Catalog(contextlib.ExitStack):
    """Closing it takes the program off Python's path again."""

    def __init__(self, study: Study) -> None:
        super().__init__()
        self.study = study
        self.find = functools.lru_cache(32)(self._find)

    @functools.cached_property
    def program(self) -> ModuleType:
        """Imported from a private copy of the files that the digest covers."""
        if (main := self.study.settings["program"]) is None:
            raise Refusal(
                "The study has no program. `covey study new --program FILE` gives it one."
            )
        with _importing:
            spec = importlib.util.spec_from_file_location(Path(main).stem, self._folder / main)
            assert spec and spec.loader
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        return module

    @functools.cached_property
    def _folder(self) -> Path:
        root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="covey-study-")))
        self.study.copy_program(root)
        own = {path.stem for path in (root / PROGRAM).iterdir() if path.suffix in ("", ".py")}
        self.callback(_put_back, own, _take_out(own))
        sys.path.insert(0, str(root / PROGRAM))
        self.callback(sys.path.remove, str(root / PROGRAM))
        return root / PROGRAM

    @property
    def defined(self) -> dict[str, Any]:
        """The program's computations and processes."""
        found = vars(self.program) if self.study.settings["program"] else {}
        kinds = (Computation, Polymorphic, LearningProcess, IterativeProcess)
        return {n: v for n, v in found.items() if isinstance(v, kinds) and not n.startswith("_")}

    def entry(self, computation: Computation) -> Entry:
        """At the coordinator: how to ask for this computation."""
        if asked := getattr(computation, "_asked", None):
            self.allow_questions()
            name = {"question": asked.name, "arguments": asked.arguments}
            return Entry(computation, json.dumps(name), asked.name, asked.clear)
        for title, value in self.defined.items():
            if found := self._name(title, value, computation):
                return Entry(computation, json.dumps(found), title, title)
        raise Refusal(
            f"The sites have not approved {computation.__name__}. They run only covey's built-in "
            "questions, and what the study's program defines at its top level: take that from "
            "`sites.program`."
        )

    def _name(self, title: str, value: Any, computation: Computation) -> dict[str, Any] | None:
        if _round(value) is computation:
            return {"program": title}
        process, evaluation = getattr(computation, "_pairs", (None, None))
        if value is evaluation:
            others = (name for name, other in self.defined.items() if other is process)
            return next(({"program": title, "with": name} for name in others), None)
        for (_, spread), instance in getattr(value, "_instances", {}).items():
            if instance is computation:
                parameter = str(computation.type_signature.parameter)
                return {"program": title, "parameter": parameter, "spread": spread}
        return None

    def _find(self, text: str) -> Entry:
        """At a site: the computation of this name."""
        name = parse(text, _NAMES)
        if "question" in name:
            build = self._built_in(built_ins.QUESTIONS, name["question"])
            return self.entry(_round(build(**parse(name["arguments"], dict))))
        title, defined = name["program"], self.defined
        value, process = defined.get(title), defined.get(name.get("with"))
        if isinstance(value, Polymorphic) and "parameter" in name:
            value = value._instance(to_type(name["parameter"]), name["spread"])
        elif isinstance(value, Evaluation) and isinstance(process, LearningProcess):
            value = process._at_sites(value)
        if not isinstance(computation := _round(value), Computation):
            raise Refusal(f"The program that this site approved has no {quoted(title)}.")
        return Entry(computation, text, title, title)

    def view(self, clients: ClientData, step: list[str]) -> ClientData:
        """At a site: its data after a built-in view."""
        name, arguments = checked(step, [str])
        return self._built_in(built_ins.VIEWS, name)(clients, **parse(arguments, dict))

    def view_name(self, step: list[str]) -> str:
        """Refuses a name that is no view's, so that only covey's own reach the site's ledger."""
        self._built_in(built_ins.VIEWS, name := checked(step, [str])[0])
        return name

    def allow_questions(self) -> None:
        if not self.study.rules.questions:
            raise Refusal(
                "The sites have approved only the study's program, and not covey's built-in "
                "questions. A study allows both if it is made with --questions."
            )

    def _built_in(self, known: dict[str, Any], name: str) -> Any:
        self.allow_questions()
        for module in _WITH_BUILT_INS:
            importlib.import_module(f"covey.{module}")
        if name not in known:
            raise Refusal(
                f"This site's covey has no {quoted(name)}. Install the same version everywhere."
            )
        return known[name]


def _round(value: Any) -> Any:
    """The part of a process that reaches the clients."""
    if isinstance(value, LearningProcess):
        return value.round
    return value.next if isinstance(value, IterativeProcess) else value


def _take_out(packages: set[str]) -> dict[str, ModuleType]:
    """A module of the same name as one of the program's, as from a simulation, must not serve."""
    names = [name for name in sys.modules.copy() if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _put_back(packages: set[str], modules: dict[str, ModuleType]) -> None:
    _take_out(packages)
    sys.modules.update(modules)
