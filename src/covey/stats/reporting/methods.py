"""A paragraph of methods, from what was done."""

from collections.abc import Mapping, Sequence
from typing import Any

from covey.program.report.model_sections import SCORED
from covey.stats.results import Analysis, Curves, Fit

_MODELS = {
    "linear": "A regression model",
    "mlp": "A neural network",
    "trees": "An ensemble of boosted trees",
}
_FAMILIES = {"gaussian": "linear", "binomial": "logistic", "poisson": "Poisson"}
_ERRORS = {False: "", True: ", with robust errors", "client": ", with errors clustered by site"}


def sentences(analyses: Sequence[Analysis], models: Sequence[Mapping[str, Any]]) -> list[str]:
    found = []
    for each in analyses:
        if isinstance(each, Fit):
            found += _of_fit(each)
        elif isinstance(each, Curves):
            found += _of_curves(each)
        else:
            found += _of_table(each)
    if any(isinstance(each, Fit) for each in analyses):
        found.append(
            "Regressions used complete cases, and have Wald's 95% confidence intervals and "
            "two-sided p-values, with no adjustment for multiple comparisons."
        )
    if any("sites" in each for each in analyses):
        found.append(
            "The sites' own estimates were combined by DerSimonian and Laird's random-effects "
            "method, and their heterogeneity is given as I²."
        )
    found += map(_of_model, models)
    for least in {each["study"]["min_rows"] for each in analyses if "study" in each} - {0, 1}:
        found.append(f"Results that rest on fewer than {least} rows were withheld.")
    return found


def _of_table(table: Analysis) -> list[str]:
    compared = (
        ", and groups were compared by Welch's test, Pearson's chi-squared test without "
        "continuity correction, and standardised mean differences"
    ) * (len(table["groups"]) > 1)
    return [f"The cohort is described by means, quartiles and counts{compared}."]


def _of_curves(curves: Curves) -> list[str]:
    found = [
        "Survival was estimated by Kaplan and Meier's method, with Greenwood's variance and "
        "log-log confidence intervals."
    ]
    if "log_rank" in curves:
        found.append(f"The groups of {curves['by']} were compared by the log-rank test.")
    if "grid" in curves:
        found.append(f"For the curves, times were rounded up to {curves._grid()}.")
    return found


def _of_fit(fit: Fit) -> list[str]:
    if fit["kind"] == "cox":
        model = f"A Cox model of the time to the event ({fit['outcome']}) on {fit['formula']}"
        how = f" with {fit['ties'].title()}'s method for ties"
        how += f", stratified by {' and '.join(fit.strata)}" if fit.strata else ", unstratified"
        how += f", on {fit._grid()}" if "grid" in fit else ""
    else:
        model = f"A {_FAMILIES[fit['family']]} regression ({fit['formula']})"
        how = " by maximum likelihood"
    roles = {"offset": "the offset", "weights": "the weights", "freq_weights": "the frequencies"}
    how += "".join(f", with {text} {fit[role]}" for role, text in roles.items() if role in fit)
    found = [f"{model} was fitted{how}{_ERRORS[fit['robust']]}."]
    return found + ["Proportional hazards were assumed, not tested."] * (fit["kind"] == "cox")


def _of_model(model: Mapping[str, Any]) -> str:
    private = ""
    if privacy := model.get("privacy"):
        private = (
            f", with differential privacy (ε {privacy['epsilon']:.3g}, δ {privacy['delta']:g})"
        )
    return (
        f"{_MODELS[model['settings']['model']]} of {model['label']} was trained on "
        f"{', '.join(model['features'])} in {model['rounds']:,} federated rounds{private}, and "
        f"tested on {SCORED[model['scored']]}."
    )
