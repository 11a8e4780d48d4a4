"""A prediction model's part of a study's report."""

from collections.abc import Mapping
from typing import Any

from covey.program import model_sections
from covey.report import Block, Disclosure, Inclusion, Reportable

_COLUMNS = "The names and types of the columns"
_MODELS = {
    "linear": "A regression model",
    "mlp": "A neural network",
    "trees": "An ensemble of boosted trees",
}


class Prediction(Reportable):
    """From the results of `train`."""

    def __init__(self, model: Mapping[str, Any]) -> None:
        self._model = model

    @property
    def title(self) -> str:
        return f"Prediction of {self._model['label']} ({self._model['settings']['model']})"

    def file_stem(self) -> str:
        return "prediction"

    def blocks(self) -> list[Block]:
        return model_sections.prediction(self._model)

    def methods(self) -> list[str]:
        return [_in_words(self._model), *_imputation(self._model)]

    def included(self) -> Inclusion:
        rows = self._model["rows"]
        used, gone = rows["train"] + rows["test"], rows["without_label"]
        notes = [f"Left out for a missing outcome: {gone:,}."] if gone else []
        return Inclusion(used + gone, used, self._model["settings"]["clients"], notes=notes)

    def between_sites(self) -> list[Block]:
        return model_sections.between_sites(self._model)

    def disclosure(self) -> Disclosure:
        model = self._model
        totals, separate = ["Sums that describe the model's columns, and that score it"], []
        robust = model["settings"]["aggregator"] in ("median", "trimmed-mean", "krum")
        if robust or model["scored"] == "left out":
            separate.append("Each site's own updates of the model, or totals that show them")
        else:
            totals.append("Updates of the model, in each round")
        if model["clients"]:
            separate.append("Each site's size, outcomes and scores")
        return Disclosure(
            "withheld" in model and not model.get("simulated"), totals, [*separate, _COLUMNS]
        )


def _in_words(model: Mapping[str, Any]) -> str:
    private, privacy = "", model.get("privacy")
    if privacy:
        private = (
            f", with differential privacy (ε {privacy['epsilon']:.3g}, δ {privacy['delta']:g})"
        )
    return (
        f"{_MODELS[model['settings']['model']]} of {model['label']} was trained on "
        f"{', '.join(model['features'])} in {model['rounds']:,} federated rounds{private}, and "
        f"tested on {model_sections.SCORED[model['scored']]}."
    )


def _imputation(model: Mapping[str, Any]) -> list[str]:
    gaps = ", ".join(f"{name}: {cells:,}" for name, cells in model["missing_cells"].items())
    if not gaps:
        return []
    how = "were imputed by the mean of the training rows and flagged, or made a category"
    if model["settings"]["model"] == "trees":
        how = "were not imputed, and each split learned which way they go"
    elif model.get("privacy"):
        how = "were imputed by the centre of their variable"
    return [f"In the model of {model['label']}, missing values ({gaps}) {how}."]
