"""Chooses the process for a table's examples, and runs its rounds."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from covey import program
from covey.data import ClientData, with_quorum
from covey.formats import PathLike
from covey.program.store import Folder
from covey.queries import Policy, Request
from covey.tabular.inputs import private
from covey.tabular.inputs.counting import Counts
from covey.tabular.inputs.preprocessing import Json, Preprocessing, tagged
from covey.tabular.options import Protection, Recipe
from covey.tabular.training import algorithms, networks, private_rows, trees

_UNPROTECTED = (
    "the preprocessing statistics stored with the model: means, deviations, categories, classes "
    "and fill-in values",
    "the batch size, epochs, rate and weight decay, which were chosen from the table's size",
    "the test results, and each client's size and label counts, here and in the report",
)


@dataclass(frozen=True)
class Routines:
    """Those that train so many `models` of the column `outcome`, without what they have to
    learn."""

    recipe: Recipe
    budget: Protection
    policy: Policy
    outcome: str
    models: int
    with_accuracy: bool

    @property
    def is_unmasked(self) -> bool:
        return self.recipe.aggregator in algorithms.IN_THE_CLEAR and not self.policy.is_open

    def requests(self) -> list[Request]:
        if self.recipe.model == "trees":
            return [self.gradients()]
        if self.budget.protect == "rows":
            return [networks.Batched(), self.private_round()]
        return [networks.Batched(), self.training_round(), self.learning_curve()]

    def gradients(self) -> trees.Gradients:
        depth = self.recipe.depth or trees.MOST_DEPTH
        return trees.Gradients(self.recipe.rounds * self.models, depth)

    def private_round(self) -> private_rows.PrivateRound:
        assert self.budget.epsilon and self.budget.delta
        return private_rows.PrivateRound(
            epsilon=self.budget.epsilon, delta=self.budget.delta, given=self._given, **self._network
        )

    def training_round(self) -> algorithms.TrainingRound:
        kind = algorithms.UnmaskedRound if self.is_unmasked else algorithms.TrainingRound
        return kind(
            algorithm=self.recipe.algorithm,
            aggregator=self.recipe.aggregator,
            is_private=self.budget.epsilon is not None,
            given=self._given,
            **self._network,
        )

    def learning_curve(self) -> networks.LearningCurve:
        return networks.LearningCurve(**self._network)

    @property
    def _given(self) -> Json:
        names = ("clients_per_round", "epochs", "batch_size", "learning_rate")
        return {name: getattr(self.recipe, name) for name in names}

    @property
    def _network(self) -> Json:
        return {
            "outcome": self.outcome,
            "kind": self.recipe.model,
            "seed": self.recipe.seed,
            "times": self.recipe.rounds * self.models,
            "with_accuracy": self.with_accuracy,
        }


class Rounds:
    """The hyperparameters for some `examples`, which `counts` describes, and how to train by them.
    `clients` is the number of all clients, with examples or not."""

    def __init__(
        self,
        routines: Routines,
        steps: Preprocessing,
        counts: Counts,
        examples: ClientData,
        clients: int,
    ) -> None:
        self._routines, self._steps, recipe = routines, steps, routines.recipe
        self._budget = budget = private.remaining(routines.budget, steps.private)
        self._chosen: algorithms.Hyperparameters | private_rows.Hyperparameters | trees.Boosting
        if steps.binned:
            self._chosen = algorithms.boosting(
                recipe, steps, counts, examples, routines.gradients()
            )
            self.settings = {"clients": len(examples), **self._chosen.settings, "aggregator": "sum"}
        elif budget.protect == "rows":
            self._chosen = private_rows.choose(recipe, budget, steps, len(examples), counts.rows)
            self.settings = vars(self._chosen) | {"algorithm": "dp-sgd"}
        else:
            sizes = clients, clients, clients * private.USUAL_ROWS
            if not steps.private:
                holders = len(examples) if routines.policy.is_open else int(counts.labelled.sites)
                sizes = len(examples), holders, counts.rows
            self._chosen = algorithms.choose(recipe, budget, steps, *sizes)
            self.settings = vars(self._chosen)

    def weights(self, examples: ClientData) -> Any:
        return self.run(examples, None, None, {}, False).weights

    def run(
        self,
        train: ClientData,
        test: ClientData | None,
        out: PathLike | None,
        notes: dict[str, Json],
        progress: bool,
    ) -> program.Run:
        recipe, budget, spent = self._routines.recipe, self._budget, self._steps.private

        @functools.cache  # the folder takes no file of ours until `program.train` has claimed it
        def write_notes() -> None:
            if out is not None:
                for name, note in notes.items():
                    Folder(out).write_note(name, note)

        run = program.train(
            **self._process(train, test, out),
            rounds=recipe.rounds,
            seed=recipe.seed if budget.epsilon is None else None,  # private cohorts are a secret
            epsilon=budget.epsilon,
            delta=budget.delta,
            unprotected=private.unprotected(spent) if spent else _UNPROTECTED,
            directory=out,
            settings=self._steps.to_json(),
            callback=lambda _: write_notes(),
            progress=progress,
        )
        write_notes()
        return run

    def _process(self, train: ClientData, test: ClientData | None, out: PathLike | None) -> Json:
        """The arguments of `program.train` for the process, its data and its evaluation. Unlike the
        statistics, a round of a network can do with the study's quorum."""
        routines, chosen = self._routines, self._chosen
        if isinstance(chosen, trees.Boosting):
            return {"process": chosen, "data": train}
        inputs = sum(feature.width for feature in self._steps.features)
        learned: Json = {"label": tagged(self._steps.label), "inputs": inputs}
        arguments = algorithms.sampling(chosen, self._budget, len(train))
        if isinstance(chosen, private_rows.Hyperparameters):  # an evaluation would be exact
            process = replace(routines.private_round(), chosen=chosen, **learned).build()
            return arguments | {
                "process": process,
                "data": networks.Batched().of(with_quorum(train)),
            }
        accountant = program.accountant_of(out)
        noise = algorithms.noise_for(routines.recipe, chosen, self._budget, accountant)
        routine = replace(routines.training_round(), chosen=chosen, noise=noise, **learned)
        arguments["process"] = routine.build()
        arguments["data"] = networks.Batched(chosen.batch_size).of(with_quorum(train))
        if test is not None:
            arguments["evaluate"] = replace(routines.learning_curve(), **learned).build()
            arguments["eval_data"] = networks.Batched().of(with_quorum(test))
            arguments["evaluate_every"] = self._evaluate_every(chosen, out)
        return arguments

    def _evaluate_every(self, chosen: algorithms.Hyperparameters, out: PathLike | None) -> int:
        """For the learning curve. At sites an evaluation takes as many requests as a round."""
        if out is not None and Folder(out).has_begun():
            return Folder(out).settings()["evaluation"]["evaluate_every"]
        once_each = math.ceil(chosen.clients / chosen.clients_per_round)
        return min(once_each, 10) if self._routines.policy.is_open else 10
