"""A site's own account of the privacy that its rows have spent, over all runs and studies.

The account belongs to the site's key, and not to one state folder. So once there is a budget or a
private step, copies are kept beside the key and in the user's own folder for programs' state. A
ledger takes up what they hold, and so survives another folder, a lost file and an older backup.
"""

import contextlib
import fnmatch
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import filelock
import msgspec

from covey.core.checks import check_number
from covey.core.errors import InputError, InputTypeError, Refusal, option, warn
from covey.formats import Format, PathLike
from covey.privacy.guarantees import Guarantee, spent_on_rows
from covey.privacy.mechanisms import RowNoise
from covey.sites.keys import Key, sha256
from covey.sites.messages import quoted

FILE = "ledger.json"
_MOST_KINDS = 32  # of noise and rate: another party chooses them, and each is costly to account
_CURE = "Restore it: without it, the site would not know what privacy it has spent."


class _Steps(msgspec.Struct):
    noise_multiplier: Annotated[float, msgspec.Meta(ge=0)]
    sampling_rate: Annotated[float, msgspec.Meta(gt=0, le=1)]
    steps: Annotated[int, msgspec.Meta(ge=0)]


class _Stored(msgspec.Struct):
    epsilon: Annotated[float, msgspec.Meta(gt=0)] | None
    delta: Annotated[float, msgspec.Meta(gt=0, lt=1)]
    spent: list[_Steps]
    unprotected: list[str]


_FORMAT = Format("covey ledger", 1, _Stored, cure=_CURE)


def read_ledger(state: PathLike) -> Guarantee:
    """What the site with this state folder has spent. `unprotected` names all that it has answered
    without noise. The site may be running."""
    if not (Path(state) / "site.json").exists():
        raise InputError(f"{state} is not the state folder of a site.")
    if not (Path(state) / FILE).exists():
        raise InputError(f"{Path(state) / FILE} is missing. {_CURE}")
    return Ledger(Path(state)).spent()


def copies_for(key: Key) -> list[Path]:
    """Where the copies of this key's ledger belong."""
    copies = [key.path.resolve().with_name(f"{key.party.name}.{FILE}")]
    home = os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    if not home.startswith("~"):  # or else the user has no home
        name = f"{key.party.name}-{sha256(key.party.key.encode())[:16]}.json"
        copies.append(Path(home, "covey", "ledgers", name).absolute())
    return copies


def _guarantee(steps: Counter[tuple[float, float]], delta: float) -> Guarantee:
    return spent_on_rows((RowNoise(*kind, count) for kind, count in steps.items()), delta)


class Ledger:
    """The file ledger.json: the budget, the private steps taken so far, and the names of what has
    used the rows without noise. `allowed` has patterns for those that may do so under a budget.

    In a folder that has been `used`, a ledger that is not there is lost, and not empty.
    """

    def __init__(self, folder: Path, copies: Sequence[Path] = (), used: bool = False) -> None:
        self._path, self._copies = folder / FILE, copies
        self.epsilon, self.delta = math.inf, 1e-5
        self._steps = Counter[tuple[float, float]]()
        self._exact: list[str] = []
        self._allowed: Sequence[str] = ()
        stored = self._take_up([self._path, *copies])
        self._lost = used and not stored
        if stored and self.epsilon == math.inf:
            self.delta = stored[0].delta

    def set_budget(
        self, epsilon: float | None, delta: float | None, allowed: Sequence[str]
    ) -> None:
        """What is not given stays as it was, so a forgotten flag does not lift a budget."""
        if isinstance(allowed, str):
            raise InputTypeError(f"unprotected is a list of names. Write [{allowed!r}].")
        if self._lost and epsilon != math.inf:
            raise InputError(
                f"{self._path} is missing. {_CURE} If the site never had a budget, start it once "
                f"with {option('epsilon', math.inf)}."
            )
        with self._up_to_date(will_copy=epsilon not in (None, math.inf)):
            if epsilon is not None:
                self.epsilon = check_number(option("epsilon"), epsilon, "(0, inf]")
            if delta is not None:
                self.delta = check_number(option("delta"), delta, "(0, 1)")
            if self.epsilon < math.inf:
                spent_on_rows([RowNoise(1.0, 1.0, 1)], self.delta)  # is the accountant installed?
            elif allowed or (delta is not None and epsilon is None):
                raise InputError(
                    f"The site has no budget to apply that to. Give {option('epsilon')}."
                )
            self._allowed, self._lost = tuple(allowed), False
            copied = self._write()
        if self.epsilon < math.inf and self._copies and not copied:
            warn(
                f"No copy of the ledger can be written to {' or '.join(map(str, self._copies))}, "
                "so another state folder would begin a new budget. Set XDG_STATE_HOME."
            )

    def spent(self) -> Guarantee:
        guarantee = _guarantee(self._steps, self.delta)
        return replace(guarantee, unprotected=(*guarantee.unprotected, *self._exact))

    def balance(self) -> dict[str, float]:
        """For the audit log. Without a budget it is empty, and no accountant is needed."""
        if self.epsilon == math.inf:
            return {}
        return {"epsilon": self.spent().epsilon, "budget": self.epsilon, "delta": self.delta}

    def charge(self, uses: Sequence[RowNoise]) -> dict[str, float]:
        """Puts steps on the disk's record before they are taken, or refuses them. Returns their
        number, with the balance."""
        with self._up_to_date(will_copy=True):
            after = self._steps.copy()
            for use in uses:
                after[use.noise_multiplier, use.sampling_rate] += use.steps
            if self.epsilon < math.inf:
                self._check(after)
            self._steps = after
            self._write()
        return {"steps": sum(use.steps for use in uses), **self.balance()}

    def allow_exact(self, name: str) -> None:
        """Records a computation or a view that is not private, or refuses it."""
        with self._up_to_date():
            is_allowed = any(fnmatch.fnmatchcase(name, pattern) for pattern in self._allowed)
            if self.epsilon < math.inf and not is_allowed:
                raise Refusal(
                    f"The site has a privacy budget, and {quoted(name)} uses its rows without "
                    "noise. Its staff can allow that, outside the guarantee, with "
                    f"{option('unprotected')}."
                )
            if name not in self._exact:
                self._write(name)
                self._exact.append(name)

    def _check(self, steps: Counter[tuple[float, float]]) -> None:
        if len(steps) > max(_MOST_KINDS, len(self._steps)):
            raise Refusal(
                f"The site accounts for at most {_MOST_KINDS} pairs of noise multiplier and "
                "sampling rate. Use one of the earlier pairs."
            )
        if not (epsilon := _guarantee(steps, self.delta).epsilon) <= self.epsilon:
            raise Refusal(
                f"This would bring the site's epsilon to {epsilon:.4g}, past its budget of "
                f"{self.epsilon:g} at delta {self.delta:g}. Only its staff can raise that."
            )

    def _is_copied(self) -> bool:
        return (
            self.epsilon < math.inf or bool(self._steps) or any(map(os.path.exists, self._copies))
        )

    @contextlib.contextmanager
    def _up_to_date(self, will_copy: bool = False) -> Iterator[None]:
        """Another site may run with this key. Meanwhile it waits, and its steps are counted."""
        with contextlib.ExitStack() as locks:
            for copy in self._copies if will_copy or self._is_copied() else ():
                with contextlib.suppress(OSError):
                    copy.parent.mkdir(0o700, parents=True, exist_ok=True)
                    locks.enter_context(filelock.FileLock(copy.with_suffix(".lock")))
            self._take_up(self._copies)
            yield

    def _take_up(self, paths: Sequence[Path]) -> list[_Stored]:
        """Counts all that these files record. Steps only ever grow, so the most are the latest. Of
        the budgets, the strictest holds."""
        stored = [_FORMAT.read(path) for path in paths if os.path.exists(path)]
        for each in stored:
            steps = Counter[tuple[float, float]]()
            for kind in each.spent:
                steps[kind.noise_multiplier, kind.sampling_rate] += kind.steps
            self._steps |= steps
            if each.epsilon is not None:
                self.delta = min(self.delta, each.delta) if self.epsilon < math.inf else each.delta
                self.epsilon = min(self.epsilon, each.epsilon)
            self._exact += [name for name in each.unprotected if name not in self._exact]
        return stored

    def _write(self, *more_exact: str) -> bool:
        """Returns whether any copy was written."""
        spent = [_Steps(float(noise), float(rate), n) for (noise, rate), n in self._steps.items()]
        epsilon = self.epsilon if self.epsilon < math.inf else None
        stored = _Stored(epsilon, self.delta, spent, [*self._exact, *more_exact])
        _FORMAT.write(self._path, stored, indent=1)
        copied = False
        for copy in self._copies if self._is_copied() else ():
            with contextlib.suppress(OSError):  # a key's folder is often read-only
                _FORMAT.write(copy, stored, indent=1, private=True)
                copied = True
        return copied
