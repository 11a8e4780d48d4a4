"""A trained model of a table: it predicts, and is tested at the clients."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from covey import program, queries
from covey.core.errors import InputError, RunError, warn
from covey.data import ClientData
from covey.frame import Cohort, Data, FileOptions, People, Rules, as_names, with_keywords
from covey.frame.cells import listed
from covey.program.store import Folder
from covey.tabular import comparing, exporting, scoring
from covey.tabular.inputs import counting, features
from covey.tabular.inputs.label import Classes
from covey.tabular.inputs.preprocessing import Preprocessing
from covey.tabular.options import Decision
from covey.tabular.predictions import Predictions
from covey.tabular.results import Evaluation, Training, withheld
from covey.tabular.training import trained_rows
from covey.tabular.training.splitting import Holdout, Untrained

NOTES = ("trained_rows", "classes", "ranges")  # in a run's folder, beside settings and weights


class Model:
    """What `train` and `load` return. Its methods take a table as `read_table` does, or clients.

    Attributes:
        label: The name of the column that it predicts.
        features: The names of the columns that it needs.
        classes: An array of the label's own values, or None if it predicts numbers.
        results: What `train` reports, with the scores on held-out rows. None after `load`.
        run: The `program.Run`, with the weights and each round's metrics.
    """

    def __init__(self, run: program.Run, notes: Mapping[str, Mapping[str, Any]]) -> None:
        self._preprocessing = steps = Preprocessing.of(run)
        if run.weights is None:
            raise RunError(f"The run in {run.directory} has no weights yet. Train it again.")
        self._notes = {name: dict(notes.get(name, {})) for name in NOTES}
        self.run, self.label = run, steps.label.name
        self.features = [feature.name for feature in steps.features]
        self.classes = None
        if isinstance(steps.label, Classes):
            self.classes = steps.label.own_values(self._notes["classes"])
        self.results: Training | None = None

    def __repr__(self) -> str:
        brief = f"Model of {self.label!r} from {listed(self.features, 10)}"
        return (
            repr(self.results) if self.results else f"{brief}, in {self.run.directory or 'a file'}"
        )

    @with_keywords
    def predict(self, data: Data, *, form: FileOptions) -> np.ndarray:
        """The likeliest of `classes`, or the number, for each row in the table's order."""
        return self.predictions(data, **vars(form)).arrays()[0]

    @with_keywords
    def predict_proba(self, data: Data, *, form: FileOptions) -> np.ndarray:
        """Probabilities, with a row for each of the table's and a column for each of `classes`."""
        if self.classes is None:
            raise InputError(f"The model of {self.label!r} has no classes. Use predict.")
        return self.predictions(data, **vars(form)).arrays()[1]

    @with_keywords
    def predictions(
        self, data: Data, *, keep: Iterable[str] = (), form: FileOptions
    ) -> Predictions:
        """The table that `covey predict` writes, with copies of the columns in `keep`."""
        steps, weights = self._preprocessing, self.run.weights
        return Predictions(steps, weights, self._ranges(), self.classes, data, form, as_names(keep))

    @with_keywords
    def evaluate(
        self,
        data: Data,
        *,
        client: str | None = None,
        all_rows: bool = False,
        rule: Decision,
        form: FileOptions,
        people: People,
        rules: Rules,
    ) -> Evaluation:
        """Scores the model, overall and by client, as `covey evaluate` does.

        Of a client that brings the very rows it trained on, only the held-out ones are scored,
        unless `all_rows` is set. `client`, `where` and `person` are as in training unless given,
        and "" is none.
        """
        steps = self._preprocessing
        scoring.positive_of(steps.label, rule)
        if client is None and not isinstance(data, ClientData):
            client = steps.flags["client"]
        where = steps.flags.get("where", ()) if people.where is None else people.where
        person = steps.flags.get("person") if people.person is None else people.person
        options = vars(rules) | {"where": list(filter(None, where)), "person": person or None}
        cohort = steps.read_labelled(data, client or None, form, **options)
        return queries.run(self._evaluate(cohort, all_rows, rule))

    async def _evaluate(self, cohort: Cohort, all_rows: bool, rule: Decision) -> Evaluation:
        steps, label = self._preprocessing, self._preprocessing.label
        conditions = await cohort.steps()
        rows, scored = self._rows_to_score(cohort.clients, all_rows)
        counts, tested = await counting.count(rows, steps.settings), replace(cohort, clients=rows)
        if not counts.rows:
            raise InputError("The table has no row with a label that the model was not trained on.")
        cohort.policy.require(counts.labelled, "The test", "Score more rows.")
        counting.warn_of_unlabelled(steps, counts.unlabelled)
        await counting.warn_of_unknown(steps, counts, tested)
        if isinstance(label, Classes):
            label.warn_if_all_are_the_rest(counts.classes)
            if label.rest and counts.classes[label.classes[0]]:
                await comparing.check_one_vs_rest(cohort, label)
        steps = counts.with_baseline(steps)
        await features.warn_of_unseen(steps.features, counts.gaps, tested)
        examples = steps.examples(rows, scoring.needs_ids(rows))
        return Evaluation(
            run=None if self.run.directory is None else str(self.run.directory),
            rounds=self.run.weights_round,
            **steps.label.about(),
            scored=scored,
            rows={"test": counts.rows, "without_label": counts.unlabelled},
            **counts.filled_in(),
            **scoring.score([self.run.weights], steps, examples, rule),
            steps=conditions or None,
            withheld=withheld(cohort.policy),
        )

    def report(self, out: str | os.PathLike[str] | None = None) -> Path:
        """Writes the run as one HTML file, by default in its folder, and returns the path."""
        if self.run.directory is None:
            raise RunError("A report is made from a run's folder. Pass out= to train.")
        return program.report(self.run.directory, out)

    def export(self, out: str | os.PathLike[str] | None = None) -> Path:
        """Writes only what prediction needs as one file, by default model.safetensors in the run's
        folder, and returns the path. `load` opens it. Of a private model, all of it is covered."""
        if out is None and self.run.directory is None:
            raise RunError("This model has no folder. Name the file to write.")
        path = Path(out or Path(self.run.directory or "", "model.safetensors"))
        exporting.write(path, self.run, self._preprocessing, self._notes)
        return path

    def _ranges(self) -> dict[str, list[float]]:
        """Those of training. Where sites or privacy withhold one, four deviations each way."""
        known, ranges = self._notes["ranges"].get("columns", {}), {}
        for f in (f for f in self._preprocessing.features if isinstance(f, features.Number)):
            low, high = known.get(f.name, (0, 0))
            ranges[f.name] = (
                [low, high] if low < high else [f.mean + n * f.deviation for n in (-4, 4)]
            )
        return ranges

    def _rows_to_score(self, clients: ClientData, all_rows: bool) -> tuple[ClientData, str]:
        """Also returns how they relate to the rows of training."""
        steps = self._preprocessing
        unchanged, doubt = trained_rows.recognise(self._notes["trained_rows"], steps, clients)
        scored = "held-out" if unchanged else "new"
        if doubt:
            scored = "perhaps trained on"
            warn(
                f"{doubt}, so all are scored. If the model was trained on some of them, the result "
                "is too good."
            )
        if (all_rows or not steps.flags["test_fraction"]) and unchanged:
            warn("The model was trained on most of these rows: the result is too good.")
            return clients, "trained on"
        return Untrained(Holdout.of(steps.flags), unchanged).of(clients), scored


def load(run: str | os.PathLike[str]) -> Model:
    """The model in a folder that `train(out=...)` or `covey train` wrote, or an exported one."""
    if Path(run).is_file():
        return Model(*exporting.read(Path(run)))
    return Model(program.open_run(run), {name: Folder(run).read_note(name) for name in NOTES})
