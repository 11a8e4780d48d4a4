"""What the methods share: how they take weights, and how their results are stored."""

import hashlib
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from covey.core.checks import check_instance
from covey.core.errors import MissingFileError, option
from covey.formats import Format, Json, PathLike, records
from covey.frame import Analysis, Cohort, Findings
from covey.queries import Request
from covey.stats.regression.predictor import WEIGHT, PropensityWeights

Weights = str | PropensityWeights | None  # a column or an expression, or the result of `propensity`

# The class of each kind of result, in the order of a report.
KINDS = {
    "table-one": "table_one:Baseline",
    "propensity": "propensity:Balance",
    "rates": "rates:RateTable",
    "kaplan-meier": "kaplan_meier:Curves",
    "cumulative-incidence": "cumulative_incidence:Incidence",
    "glm": "glm:Fit",
    "cox": "cox:Fit",
    "fine-gray": "cox:Fit",
    "validate": "validate:Validation",
}


def _from_version_1(content: Json) -> Json:
    """Its times were rounded up to the grid."""
    return content | {"rounded": True} if "grid" in content else content


STORED = Format(
    "covey statistics",
    2,
    dict,
    migrations={1: _from_version_1},
    cure="Repeat its analysis, or delete it.",
)


@dataclass(kw_only=True)
class Stored(Findings):
    """A result that `out=` stores, in a file of this `name`."""

    format: str = STORED.name
    version: int = STORED.version
    name: str = ""
    kind: str

    def file_stem(self) -> str:
        return self.name

    def save(self, folder: PathLike, name: str | None = None) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        STORED.write(Path(folder, f"{name or self.name}.json"), dict(self))


Found = TypeVar("Found", bound=Stored)


@dataclass(frozen=True)
class Statistic(Analysis[Found]):
    """Its settings that hold `text` must be columns or expressions, or None."""

    text: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name in self.text:
            value = getattr(self, name)
            if isinstance(value, list | tuple) and name in ("by", "strata"):
                self._set(name, " + ".join(map(str, value)) or None)
            elif value is not None:
                check_instance(option(name), value, str, "a column or an expression")
        weights: Any = getattr(self, "weights", None)
        if hasattr(weights, "weighting"):
            self._set("weights", weights.weighting)
        elif not isinstance(weights, str | PropensityWeights | None):
            check_instance(option("weights"), weights, str, "a column, or the result of propensity")

    def store(self, result: Found, folder: PathLike) -> None:
        result.save(folder)

    @property
    def propensity(self) -> PropensityWeights | None:
        weights = getattr(self, "weights", None)
        return weights if isinstance(weights, PropensityWeights) else None

    @property
    def weight_column(self) -> str | None:
        return WEIGHT if self.propensity else getattr(self, "weights", None)

    @property
    def weights_in_words(self) -> str | None:
        return self.propensity.in_words() if self.propensity else self.weight_column

    def weighted(self, cohort: Cohort) -> Cohort:
        """With the column of a propensity model's weights, if it has those."""
        return (
            replace(cohort, clients=self.propensity.of(cohort.clients))
            if self.propensity
            else cohort
        )

    def weight_requests(self) -> list[Request]:
        return [self.propensity] if self.propensity else []

    def reading(self, *texts: str | None) -> list[str]:
        """These formulas and expressions, and those that its weights need."""
        of_weights = self.propensity.texts if self.propensity else [self.weight_column]
        return [text for text in (*texts, *of_weights) if text is not None]

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)


def name_for(
    cohort: Cohort, asked: Mapping[str, Any], robust: object = None, also: object = None
) -> str:
    """It follows from what was `asked`, so that asking again replaces the stored result."""
    conditions = [text for each in cohort.filters for text in each.conditions]
    asked = {key: value for key, value in asked.items() if value is not None}
    question = [asked | ({"where": conditions} if conditions else {}), robust, also]
    digest = hashlib.sha256(records.to_json(records.plain(question)).encode()).hexdigest()
    about = f"{asked['kind']} {asked.get('formula', asked.get('by', ''))}"
    return "-".join(re.findall(r"[a-z0-9]+", about.lower()))[:40].rstrip("-") + f"-{digest[:6]}"


def read_result(path: Path) -> Stored:
    if not path.is_file():
        raise MissingFileError(f"There is no stored result {path}. {option('out')} writes one.")
    content = STORED.read(path) | {"name": path.stem}
    with STORED.reading(path):
        kind = pkgutil.resolve_name(f"covey.stats.methods.{KINDS[content['kind']]}")
        result = kind.from_json(content)
        repr(result)  # content that cannot be shown is damaged too
    return result


def stored(folder: Path) -> list[Stored]:
    """The results in a folder, oldest first. Other files are passed over."""
    paths = sorted(folder.glob("*.json"), key=lambda path: (path.stat().st_mtime_ns, path))
    return [read_result(path) for path in paths if STORED.name.encode() in path.read_bytes()[:60]]
