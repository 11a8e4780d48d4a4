"""All that covey itself can ask of a site, by name. A class is imported when it is first asked for.

Each query says in its `sends` what leaves a site for it.
"""

import importlib
import pkgutil

from covey.data import built_ins
from covey.queries import Request

# What a study may let the built-in questions upload without masks.
CLEAR = {
    "updates": "each site's own update of a model, which can show much of its rows, for the "
    "aggregators median, trimmed-mean and krum, and for leaving out one site at a time",
}

# Each request's module, and the names of its classes there.
_BY_MODULE = {
    "frame.reading": ["Blanked"],
    "frame.views": ["Identified", "Derived", "Where"],
    "frame.cohort": ["Selection"],
    "frame.models.census": ["Census", "ColumnSums"],
    "frame.models.effects": ["EffectSums", "EffectSpreads", "EffectDirections"],
    "frame.summaries.levels": ["LevelSketch", "LevelTable"],
    "frame.summaries.categories": ["Tally"],
    "frame.summaries.numbers": ["Sums", "Deviations"],
    "frame.summaries.ranks": ["Below"],
    "stats.outcomes": ["Codes"],
    "stats.regression.predictor": ["Predictions", "PropensityWeights"],
    "stats.regression.random_effects": ["GroupCounts", "LinearSums", "Quadrature"],
    "stats.survival.timeline": ["CellCounts", "EventMoments"],
    "stats.survival.curves": ["AtRisk", "PersonTime", "Influence"],
    "stats.survival.partial_likelihood": [
        *("CoxStart", "CoxStep", "RiskSums", "RowSums", "CoxOwnFit", "CoxSiteScores"),
        "CensoringScore",
    ],
    "stats.methods.glm": ["GlmStart", "GlmStep", "GlmOwnFit", "GlmSiteScores"],
    "stats.methods.propensity": ["BalanceSums"],
    "stats.methods.rates": ["RateSums", "RateErrors"],
    "stats.methods.validate": ["Calibration", "Concordance"],
}
REQUESTS = {name: f"{module}:{name}" for module, names in _BY_MODULE.items() for name in names}

_UNPORTED = ("analytics", "tabular.describing")


def request_class(name: str) -> type[Request] | None:
    place = REQUESTS.get(name.rpartition(".")[2])
    if place is not None:
        request = pkgutil.resolve_name(f"covey.{place}")
        return request if request.name == name else None
    for module in (*_UNPORTED, "tabular.model", "tabular.training"):
        importlib.import_module(f"covey.{module}")
    return built_ins.UNPORTED.get(name)
