"""`Run`, the result of training, and `open_run`, which reads one from its folder."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.core.errors import InputTypeError, RunError, warn
from covey.formats import PathLike, records
from covey.privacy.guarantees import Guarantee
from covey.program.store import formats
from covey.program.store.folder import Folder


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run:
    """The result of `train`, or of `open_run`.

    `history` has a dict of metrics for each round, and `state` is the process's after the last.
    `weights` are those after `weights_round`: the last round, or with early stopping the best.
    `stopped` is "rounds", "early stopping" or "privacy budget", or None for an unfinished run.
    `privacy` is the guarantee that covers all its rounds, or None if it has none.

    Where clients have weights of their own, `weights` are the server's, and reading them warns if
    that leaves layers untrained. The clients' own are in `weights_state`, the state after
    `weights_round`.
    """

    state: Any
    history: list[dict[str, Any]]
    weights: Any
    weights_round: int
    stopped: str | None
    privacy: Guarantee | None
    settings: dict[str, Any]
    directory: Path | None
    weights_state: Any = None
    _untrained: Sequence[str] = ()

    if not TYPE_CHECKING:  # or any misspelt attribute would pass

        def __getattribute__(self, name):
            if name == "weights" and self._untrained:
                warn(
                    f"run.weights are the server's, whose copy of the local layers is untrained: "
                    f"{', '.join(self._untrained[:5])}. Use process.evaluate(evaluation, "
                    "run.weights_state, cohort), or get_model_weights with a client_id."
                )
            return super().__getattribute__(name)

    def attach_evaluation(
        self,
        overall: Mapping[str, Any],
        clients: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """Stores metrics of `weights` for the report: over all clients, and by client id.

        The report leaves them out once further training has changed the weights. A run that hides
        whole clients stores numbers in place of their ids, here and in `attach_data_summary`.
        """
        found = records.plain({"overall": overall, "clients": clients or {}})
        if not all(isinstance(one, dict) for one in (found["overall"], *found["clients"].values())):
            raise InputTypeError(
                "Metrics are a dict of names and values, overall and for each client."
            )
        [found["clients"]] = self._without_ids(found["clients"])
        note = {"round": self.weights_round, **records.strict(found)}
        self._folder().write_note("evaluation", note)

    def attach_data_summary(
        self,
        sizes: Mapping[str, int],
        label_counts: Mapping[str, Mapping[Any, int]] | None = None,
    ) -> None:
        """Stores each client's number of examples, and how many have each label, for the report."""
        labels = {
            client_id: {str(label): int(count) for label, count in counts.items()}
            for client_id, counts in (label_counts or {}).items()
        }
        examples = {client_id: int(size) for client_id, size in sizes.items()}
        examples, labels = self._without_ids(examples, labels)
        self._folder().write_note("data", {"sizes": examples, "label_counts": labels})

    def _without_ids(self, *by_client: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Tables by client id, which are numbered instead if the run hides clients."""
        return formats.numbered(*by_client) if self._hides_clients else list(map(dict, by_client))

    def _read_note(self, name: str) -> dict[str, Any]:
        """One of the notes that have tables by client."""
        kind = formats.NOTES_WITHOUT_IDS[name] if self._hides_clients else formats.NOTE
        return self._folder().read_note(name, kind)

    @property
    def _hides_clients(self) -> bool:
        return self.privacy is not None and self.privacy.hides_clients

    def _folder(self) -> Folder:
        if self.directory is None:
            raise RunError("This run has no folder to store it in. Pass directory= to train.")
        return Folder(self.directory)

    def __repr__(self) -> str:
        spent = f", epsilon={self.privacy.epsilon:.4g}" if self.privacy else ""
        return f"Run({len(self.history)} rounds, stopped={self.stopped!r}{spent})"


def open_run(directory: PathLike) -> Run:
    """Reads a run's folder, even while it is being written, and needs neither process nor data.

    `state` is None, and `weights` come in plain dicts and lists, or are None before any is saved.
    """
    folder = Folder(directory)
    settings, status = folder.settings(), folder.read_note("status")
    weights, weights_round = folder.read_weights()
    logged, saved = folder.history(), status.get("round", 0)
    history = folder.first_rounds(logged, saved) + [r for n, r in logged.items() if n > saved]
    privacy = None
    if stored := status.get("privacy"):
        # The log may be ahead of the last checkpoint, and what it shows has been spent.
        epsilon = max([float(stored["epsilon"]), *(r.get("epsilon", 0.0) for r in history)])
        changes = {"epsilon": epsilon, "unprotected": tuple(stored["unprotected"])}
        privacy = Guarantee(**{**stored, **changes})
    return Run(
        state=None,
        history=history,
        weights=weights,
        weights_round=weights_round,
        stopped=status.get("stopped"),
        privacy=privacy,
        settings=settings,
        directory=folder.path,
        _untrained=status.get("untrained", ()),
    )
