"""A fitted model as a function of rows, and the views that add what it predicts as a column."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import special

from covey import Dataset
from covey.data import ClientData, Variable, with_columns
from covey.frame import Design, Expression, Frame, Learned, ModelFrame
from covey.queries import OPEN, Rows, View

WEIGHT, PREDICTION = "propensity_weight", "linear_predictor"
ESTIMANDS = {
    "ate": "the average effect",
    "att": "the effect on the treated",
    "overlap": "the overlap population",
}


@dataclass(frozen=True)
class Predictor:
    """The `frame` of a model, with its `levels`, `knots` and `coefficients`."""

    frame: Frame
    levels: dict[str, list[str]] = field(default_factory=dict)
    knots: dict[str, list[float]] = field(default_factory=dict)
    coefficients: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, model: ModelFrame, coefficients: np.ndarray) -> "Predictor":
        knots = {label: list(each) for label, each in model.knots.items()}
        return cls(model.frame, dict(model.levels), knots, coefficients.tolist())

    @property
    def learned(self) -> Learned:
        terms = {label: np.array(levels, object) for label, levels in self.levels.items()}
        return {
            "terms": terms | {label: np.array(knots) for label, knots in self.knots.items()},
            "groups": (),
        }

    @property
    def inputs(self) -> Frame:
        """Its frame without what a prediction does not need."""
        frame = self.frame
        kept: dict[str, Any] = {
            "offset": frame.offset,
            "baseline": frame.baseline,
            "categories": frame.categories,
        }
        return Frame(frame.formula, **kept, client=frame.client)

    def design(self, columns: Any = ()) -> Design:
        return self.inputs.design(columns, self.learned)

    def linear(self, rows: Rows) -> np.ndarray:
        """Each row's linear predictor. It is NaN where a variable is missing, and infinite where
        the model does not know a level."""
        design, eta = self.design(rows.columns), np.full(len(rows), np.nan)
        if len(rows):
            cases, exclusions = design.split(rows)
            complete = ~exclusions.incomplete
            for invalid in exclusions.invalid:
                complete[invalid] = False
            values = cases.matrix() @ self.coefficients + (
                0 if cases.offset is None else cases.offset
            )
            for label in self.levels.keys() & cases.factors.keys():
                values[cases.factors[label] < 0] = np.inf
            eta[complete] = values
        return eta


def _rows(columns: dict[str, Any]) -> Rows:
    return Rows(Dataset.from_tensor_slices(columns), OPEN)


@dataclass(frozen=True)
class _OfModel(View):
    """The view of a model whose `frame` is a setting, and whose estimates are learned."""

    frame: Frame
    levels: dict[str, list[str]] = field(default_factory=dict)
    knots: dict[str, list[float]] = field(default_factory=dict)
    coefficients: list[float] = field(default_factory=list)

    def fitted(self, predictor: Predictor, **more: Any) -> Any:
        return replace(self, **vars(predictor), **more)

    def _linear(self, columns: dict[str, Any]) -> np.ndarray:
        return Predictor(self.frame, self.levels, self.knots, self.coefficients).linear(
            _rows(columns)
        )


@dataclass(frozen=True)
class Predictions(_OfModel):
    """Adds the column `PREDICTION`, which is missing for a level that the model does not know."""

    learned = ("levels", "knots", "coefficients")

    def derive(self, clients: ClientData) -> ClientData:
        return with_columns(clients, lambda columns: columns | {PREDICTION: self._linear(columns)})


@dataclass(frozen=True)
class PropensityWeights(_OfModel):
    """Adds the column `WEIGHT`, for the rows that meet the model's `conditions`. It is 0 where the
    chance of treatment is within `trim` of 0 or 1. `treated` is the share that was."""

    learned = ("levels", "knots", "coefficients", "treated")
    estimand: str = "ate"
    stabilise: bool = False
    trim: float = 0.0
    conditions: tuple[str, ...] = ()
    treated: float = 0.5

    @property
    def texts(self) -> list[str]:
        return [*self.frame.texts, *self.conditions]

    def in_words(self) -> str:
        stabilised = "stabilised " if self.stabilise else ""
        trimmed = f", trimmed at {self.trim:g}" if self.trim else ""
        weights = f"{stabilised}weights for {ESTIMANDS[self.estimand]}{trimmed}"
        return f"the propensity score of {self.frame.outcome} ({weights})"

    def derive(self, clients: ClientData) -> ClientData:
        def change(columns: dict[str, Any]) -> dict[str, Any]:
            rows = _rows(columns)
            treatment = self.frame.design(rows.columns).role("outcome", rows)
            weights = self.weights(self._linear(columns), treatment)
            for text in self.conditions:
                weights[Expression.of(text, columns).numbers(columns) != 1] = np.nan
            return columns | {WEIGHT: weights}

        return with_columns(clients, change, {WEIGHT: Variable("number")})

    def weights(self, eta: np.ndarray, treatment: np.ndarray) -> np.ndarray:
        chance, against = special.expit(eta), special.expit(-eta)
        target = {"ate": 1.0, "att": chance, "overlap": chance * against}[self.estimand]
        with np.errstate(all="ignore"):
            weights = target / np.where(treatment > 0, chance, against)
        if self.stabilise:
            weights *= np.where(treatment > 0, self.treated, 1 - self.treated)
        weights[np.minimum(chance, against) < self.trim] = 0
        return np.where(np.isfinite(eta + treatment), weights, np.nan)
