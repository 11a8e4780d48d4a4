"""All that covey itself can ask of a site, by name. A class is imported when it is first asked for.

Each query says in its `sends` what leaves a site for it.
"""

import pkgutil

from covey.queries import Request

# What a study may let the built-in questions upload without masks.
CLEAR = {
    "updates": "each site's own update of a model, which can show much of its rows, for the "
    "aggregators median, trimmed-mean and krum, and for leaving out one site at a time",
}

# Each request's module, and the names of its classes there.
_BY_MODULE = {
    "frame.tables.reading": ["Blanked"],
    "frame.tables.site_tables": ["ColumnKinds", "TableCounts"],
    "frame.tables.missing_codes": ["CodeMatches"],
    "frame.tables.views": ["Identified", "Derived", "Where"],
    "frame.tables.ids": ["IdMarks"],
    "frame.cohort": ["Selection"],
    "frame.models.census": ["Census", "ColumnSums"],
    "frame.models.effects": ["EffectSums", "EffectSpreads", "EffectDirections"],
    "frame.models.outliers": ["LevelMeans", "LevelSpreads"],
    "frame.summaries.levels": ["LevelSketch", "LevelTable"],
    "frame.summaries.categories": ["Tally"],
    "frame.summaries.numbers": ["Sums", "Deviations"],
    "frame.summaries.ranks": ["Below"],
    "frame.summaries.columns": ["GroupSizes", "Present", "Histograms"],
    "analytics.by_sums": ["Values", "Words"],
    "analytics.histograms": ["RowCounts", "BinCounts", "TreeCounts"],
    "analytics.variance": ["BoundedSums"],
    "tabular.comparing": ["Survey", "Disagreeing", "OwnDisagreements", "LabelSpellings"],
    "tabular.inputs.profile": ["AsWritten"],
    "tabular.inputs.noisy_profile": ["VoteSizes", "Votes", "ClippedSums"],
    "tabular.inputs.counting": ["Holders", "ClientSizes"],
    "tabular.training.splitting": ["Untrained"],
    "tabular.training.algorithms": ["TrainingRound", "UnmaskedRound"],
    "tabular.training.private_rows": ["PrivateRound"],
    "tabular.training.networks": ["LearningCurve"],
    "tabular.training.trees": ["Gradients"],
    "tabular.training.validation": ["Unmasked", "Emptied", "Assigned"],
    "tabular.scoring": ["ClientScores"],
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

# Those whose names are not their classes', since stored runs and sites' `--unprotected` have them.
REQUESTS |= {
    "own_columns": "frame.tables.site_tables:OwnColumns",
    "agreed_columns": "frame.tables.site_tables:AgreedColumns",
    "split": "data.split:Split",
    "split_by_person": "tabular.training.splitting:SplitByPerson",
    "labelled": "tabular.inputs.preprocessing:Labelled",
    "examples": "tabular.inputs.preprocessing:Examples",
    "counts": "tabular.inputs.counting:LabelCounts",
    "batched": "tabular.training.networks:Batched",
    "scores": "tabular.scoring:Scores",
}


def request_class(name: str) -> type[Request] | None:
    place = REQUESTS.get(name.rpartition(".")[2])
    request = None if place is None else pkgutil.resolve_name(f"covey.{place}")
    return request if request is not None and request.name == name else None
