"""Simulated devices: how fast each client is, and when it is there."""

import dataclasses
import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any, NamedTuple

from covey.core.checks import check_number
from covey.core.errors import InputError
from covey.data import digest
from covey.data.ids import ClientIds
from covey.program.cohorts import randomness

_LIMITS = {"speed": "(0, inf]", "download": "(0, inf]", "upload": "(0, inf]"}
_LIMITS |= {"availability": "(0, 1]"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Devices:
    """Clients that train on `speed` rows a second, and `download` and `upload` so many bytes.

    A number is the median. Each client's speed, and both its bandwidths, differ from it by a
    log-normal factor of deviation `spread`, which the run's seed fixes. A dict has each client's
    own figure, as from a trace. A client is there for the share `availability` of each `period`,
    in one stretch that begins at a random time.
    """

    speed: float | Mapping[str, float] = 100.0
    download: float | Mapping[str, float] = 2e6
    upload: float | Mapping[str, float] = 5e5
    spread: float = 0.5
    availability: float | Mapping[str, float] = 1.0
    period: float = 86_400.0

    def __post_init__(self) -> None:
        for name, limits in (_LIMITS | {"spread": "[0, 10]", "period": "(0, inf)"}).items():
            value = getattr(self, name)
            if isinstance(value, Mapping) and name in _LIMITS:
                value = {str(c): check_number(f"{name}[{c!r}]", value[c], limits) for c in value}
            else:
                value = check_number(name, value, limits)
            object.__setattr__(self, name, value)

    def _check(self, ids: ClientIds) -> None:
        for name, value in vars(self).items():
            if isinstance(value, dict) and (lacking := [c for c in ids if c not in value]):
                raise InputError(f"The devices' {name} has no figure for {lacking[0]!r}. Add it.")

    def _describe(self) -> dict[str, Any]:
        def shown(value: Any) -> Any:
            if isinstance(value, dict):
                return f"by client, with the hash {digest.of_json(str(sorted(value.items())))[:16]}"
            return value if math.isfinite(value) else "unlimited"

        return {name: shown(value) for name, value in vars(self).items()}

    def _of(self, client_id: str, key: bytes) -> "Device":
        def own(value: Any, factor: float) -> float:
            return value[client_id] if isinstance(value, dict) else value * factor

        *chances, phase = randomness.fractions(key, f"device {client_id!a}", 3)
        fast, wide = (math.exp(self.spread * NormalDist().inv_cdf(each)) for each in chances)
        rates = own(self.speed, fast), own(self.download, wide), own(self.upload, wide)
        stay = own(self.availability, 1) * self.period
        return Device(*rates, phase * self.period, stay, self.period)


class Device(NamedTuple):
    """It comes at `phase` seconds into each period, for `stay` seconds."""

    speed: float
    download: float
    upload: float
    phase: float
    stay: float
    period: float

    def time_left(self, now: float) -> float:
        """Until it leaves. It is not there unless this is above 0."""
        return math.inf if self.stay == self.period else self.stay - self._since(now)

    def returns(self, now: float) -> float:
        """When it next comes, and a moment more lest rounding keep it away."""
        return now + self.period - self._since(now) + 1e-6 * self.stay

    def _since(self, now: float) -> float:
        return (now - self.phase) % self.period
