"""What can be asked of clients by name. A site rebuilds a request from its name and its settings,
with its own copy of the code."""

import abc
import json
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import msgspec

from covey.core.datasets.table import Table
from covey.core.errors import Refusal
from covey.data.client_data import ClientData
from covey.data.in_memory import InMemory

ViewSpec = tuple[str, dict[str, Any]]  # a view's name and settings


class Request(abc.ABC):
    """The base of frozen dataclasses whose fields are settings that JSON can hold.

    `name` is that of the class, after its package if that is covey's. In a study with a plan, a
    site takes the settings from its own copy of the plan, except for the fields that are `learned`
    from earlier totals.
    """

    name: ClassVar[str]
    learned: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            root, package, *_ = [*cls.__module__.split("."), ""]
            cls.name = f"{package}.{cls.__name__}" if root == "covey" else cls.__name__

    def settings(self) -> dict[str, Any]:
        return json.loads(json.dumps(msgspec.to_builtins(self)))

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        try:
            return msgspec.convert(settings, cls)
        except msgspec.ValidationError as error:
            raise Refusal(f"The settings of {cls.name} do not fit it: {error}.") from None


class View(Request):
    """The same clients with other data, such as fewer rows or more columns.

    `derive` must treat each client by itself, because each real site runs it alone. If totals of
    the view show as much as an unmasked upload would, `clear` names the kind of upload that a study
    must allow for it. The type of a view that `reads_files` is known only to the sites.
    """

    reads_files: ClassVar[bool] = False
    clear: ClassVar[str | None] = None

    @abc.abstractmethod
    def derive(self, clients: ClientData) -> ClientData: ...

    def of(self, clients: ClientData) -> ClientData:
        """The view of these clients, wherever they are. It keeps their policy."""
        return clients._viewed(self)

    def without_rows(self, clients: ClientData) -> ClientData:
        """The view of one empty client like these, which shows its type and its variables."""
        empty = InMemory([""], Table.empty(clients.element_type), [0])
        empty._variables, empty._policy = clients.variables, clients._policy
        empty._read_with = clients._read_with
        return self.derive(empty)

    def recipe(self, earlier: list[ViewSpec]) -> list[ViewSpec]:
        """What decides its rows, given what decides those that it derives from. Stored runs have
        hashes of this, so it must stay the same between releases."""
        return [*earlier, (self.name, self.settings())]


def recipe_of(views: Iterable[View]) -> list[tuple[str, str]]:
    """How these views derive their rows, in the form that is hashed."""
    steps: list[ViewSpec] = []
    for view in views:
        steps = view.recipe(steps)
    return [(name, json.dumps(settings, sort_keys=True)) for name, settings in steps]


class Routine(Request):
    """A built-in computation or learning process that is more than one total, such as training.
    `clear` names the kind of upload that a study must allow if it cannot be masked."""

    sends: ClassVar[str]
    clear: ClassVar[str | None] = None

    @property
    def most_asks(self) -> int:
        """How often a plan lets it be run."""
        return 1

    @abc.abstractmethod
    def define(self) -> Any:
        """A new `Computation` or `LearningProcess`."""

    def build(self) -> Any:
        """What `define` gives, marked so that it can be asked of real sites."""
        built = self.define()
        getattr(built, "round", built)._request = self
        return built
