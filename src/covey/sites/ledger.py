"""A site's own account of the privacy that its rows have spent, over all runs and studies."""

import fnmatch
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from covey.core.checks import check_integer, check_number
from covey.core.errors import InputError, InputTypeError, Refusal, option
from covey.formats import PathLike, files
from covey.privacy.guarantees import Guarantee, spent_on_rows
from covey.privacy.mechanisms import RowNoise
from covey.sites.messages import quoted

_FORMAT, _VERSION = "covey ledger", 1
_MOST_KINDS = 32  # of noise and rate: another party chooses them, and each is costly to account


def read_ledger(state: PathLike) -> Guarantee:
    """What the site with this state folder has spent. `unprotected` names all that it has answered
    without noise. The site may be running."""
    if not (Path(state) / "site.json").exists():
        raise InputError(f"{state} is not the state folder of a site.")
    return Ledger(Path(state)).spent()


def _guarantee(steps: Counter[tuple[float, float]], delta: float) -> Guarantee:
    return spent_on_rows((RowNoise(*kind, count) for kind, count in steps.items()), delta)


class Ledger:
    """The file ledger.json: the budget, the private steps taken so far, and the names of what has
    used the rows without noise. `allowed` has patterns for those that may do so under a budget."""

    def __init__(self, folder: Path) -> None:
        self._path, self.epsilon, self.delta = folder / "ledger.json", math.inf, 1e-5
        self._steps = Counter[tuple[float, float]]()
        self._exact: list[str] = []
        self._allowed: Sequence[str] = ()
        try:
            self._read()
        except FileNotFoundError:
            pass
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(
                f"{self._path} is damaged, or is of a newer covey. Restore it: without it, the "
                "site would not know what privacy it has spent."
            ) from error

    def set_budget(
        self, epsilon: float | None, delta: float | None, allowed: Sequence[str]
    ) -> None:
        """What is not given stays as it was, so a forgotten flag does not lift a budget."""
        if isinstance(allowed, str):
            raise InputTypeError(f"unprotected is a list of names. Write [{allowed!r}].")
        if epsilon is not None:
            self.epsilon = check_number(option("epsilon"), epsilon, "(0, inf]")
        if delta is not None:
            self.delta = check_number(option("delta"), delta, "(0, 1)")
        if self.epsilon < math.inf:
            spent_on_rows([RowNoise(1.0, 1.0, 1)], self.delta)  # is the accountant installed?
        elif allowed or (delta is not None and epsilon is None):
            raise InputError(f"The site has no budget to apply that to. Give {option('epsilon')}.")
        self._allowed = tuple(allowed)
        self._write()

    def spent(self) -> Guarantee:
        found = _guarantee(self._steps, self.delta)
        return replace(found, unprotected=(*found.unprotected, *self._exact))

    def balance(self) -> dict[str, float]:
        """For the audit log. Without a budget it is empty, and no accountant is needed."""
        if self.epsilon == math.inf:
            return {}
        return {"epsilon": self.spent().epsilon, "budget": self.epsilon, "delta": self.delta}

    def charge(self, uses: Sequence[RowNoise]) -> dict[str, float]:
        """Puts steps on the disk's record before they are taken, or refuses them. Returns their
        number, with the balance."""
        after = self._steps.copy()
        for use in uses:
            after[use.noise_multiplier, use.sampling_rate] += use.steps
        if self.epsilon < math.inf:
            if len(after) > max(_MOST_KINDS, len(self._steps)):
                raise Refusal(
                    f"The site accounts for at most {_MOST_KINDS} pairs of noise multiplier and "
                    "sampling rate. Use one of the earlier pairs."
                )
            if not (epsilon := _guarantee(after, self.delta).epsilon) <= self.epsilon:
                raise Refusal(
                    f"This would bring the site's epsilon to {epsilon:.4g}, past its budget of "
                    f"{self.epsilon:g} at delta {self.delta:g}. Only its staff can raise that."
                )
        self._steps = after
        self._write()
        return {"steps": sum(use.steps for use in uses), **self.balance()}

    def allow_exact(self, name: str) -> None:
        """Records a computation or a view that is not private, or refuses it."""
        if self.epsilon < math.inf and not any(fnmatch.fnmatchcase(name, p) for p in self._allowed):
            raise Refusal(
                f"The site has a privacy budget, and {quoted(name)} uses its rows without noise. "
                f"Its staff can allow that, outside the guarantee, with {option('unprotected')}."
            )
        if name not in self._exact:
            self._write([*self._exact, name])
            self._exact.append(name)

    def _read(self) -> None:
        stored = json.loads(self._path.read_bytes())
        if (stored["format"], stored["version"]) != (_FORMAT, _VERSION):
            raise ValueError(stored["version"])
        if stored["epsilon"] is not None:
            self.epsilon = check_number("epsilon", stored["epsilon"])
        self.delta = check_number("delta", stored["delta"], "(0, 1)")
        self._exact = list(map(str, stored["unprotected"]))
        for use in (RowNoise(**each) for each in stored["spent"]):
            noise = check_number("noise", use.noise_multiplier, "[0, inf)")
            rate = check_number("rate", use.sampling_rate, "(0, 1]")
            self._steps[noise, rate] += check_integer("steps", use.steps)

    def _write(self, exact: Sequence[str] = ()) -> None:
        spent = [
            {"noise_multiplier": noise, "sampling_rate": rate, "steps": count}
            for (noise, rate), count in self._steps.items()
        ]
        stored = {
            "format": _FORMAT,
            "version": _VERSION,
            "epsilon": self.epsilon if self.epsilon < math.inf else None,
            "delta": self.delta,
            "spent": spent,
            "unprotected": exact or self._exact,
        }
        files.write(self._path, json.dumps(stored, indent=1).encode())
