"""The files of a run. docs/training.md describes their format."""

import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from covey.core.errors import RunError
from covey.formats import PathLike, files, records
from covey.formats.records import Record
from covey.program.store import layout, settings, tensor_file
from covey.program.store.checkpoints import Checkpoints

_FORMAT, _VERSION = "covey run", 1
_RUN, _LOCK = "run.json", "run.lock"
_UNFINISHED_RUN = f"{_RUN}.*{files.UNFINISHED}"
_UNSEEDED = (
    "If the model is unchanged, it draws its first weights or its noise without a seed. A run can "
    "resume only if those are seeded, as with torch.manual_seed(0) before the module is made."
)
_BY_RDP = '(It is accounted by RDP. If noise_for chose its noise, pass that accountant="rdp".)'


class Folder:
    """Reads and writes a run's folder. A note is a small JSON file in it, such as `status`."""

    def __init__(self, directory: PathLike) -> None:
        self.path = Path(directory)
        self.metrics = self.path / "metrics.jsonl"
        self.weights = self.path / "weights.safetensors"
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @contextlib.contextmanager
    def claimed(self, given: Mapping[str, Any]) -> Iterator[None]:
        """Locks the folder for a run with these settings, which it makes or checks.

        The lock is the operating system's, so it ends with the process, however that ends.
        """
        import filelock

        self._refuse_if_foreign()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise RunError(
                f"Another run is writing to {self.path}. Wait for it, or choose another folder."
            ) from None
        with lock:
            if self.has_begun():
                self._refuse_if_different(given)
            else:  # no round has ended here, so a call that failed at once may be corrected
                self.checkpoints.remove([0])
                run = {"format": _FORMAT, "version": _VERSION, "settings": given}
                files.write(self.path / _RUN, json.dumps(run, indent=1).encode())
            for place in ("", "checkpoints/"):
                for leftover in self.path.glob(f"{place}*{files.UNFINISHED}"):
                    leftover.unlink(missing_ok=True)
            yield

    def has_begun(self) -> bool:
        """Whether a round has ended here."""
        return any(self.checkpoints.rounds()) or bool(self.history()) or self.weights.exists()

    def settings(self) -> dict[str, Any]:
        try:
            run = json.loads((self.path / _RUN).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise RunError(f"{self.path} is not the folder of a run: it has no {_RUN}.") from None
        except ValueError as error:
            raise RunError(f"{self.path / _RUN} is damaged, or not covey's: {error}.") from None
        match run:
            case {"format": format_, "version": int(version)} if format_ == _FORMAT:
                if version > _VERSION:
                    raise RunError(f"{self.path} has format version {version}. Upgrade covey.")
                if isinstance(run.get("settings"), dict):
                    return run["settings"]
        raise RunError(f"{self.path} is not the folder of a run: its {_RUN} is not covey's.")

    def history(self) -> dict[int, Record]:
        """The whole lines of the log, by round."""
        found = {}
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            with contextlib.suppress(ValueError):
                match records.from_json(line):
                    case {"round": int(number)} as record:
                        found[number] = record
        return found

    def first_rounds(self, logged: Mapping[int, Record], count: int) -> list[Record]:
        """A record for each of the rounds that are known to be done, even if the log lacks it."""
        numbers = range(1, count + 1)
        if missing := sum(number not in logged for number in numbers):
            warnings.warn(
                f"{self.metrics} is damaged: the metrics of {missing} round{'s' * (missing > 1)} "
                "are lost. The weights are not affected.",
                stacklevel=2,
            )
        return [logged.get(number, {"round": number}) for number in numbers]

    def write_weights(self, weights: Any, round_number: int) -> None:
        header = {"version": _VERSION, "round": round_number, "tree": layout.describe(weights)}
        files.write(
            self.weights, tensor_file.dump(layout.Layout(weights).take_apart(weights), header)
        )

    def read_weights(self) -> tuple[Any, int]:
        """The weights in plain containers and their round, or None and 0 before there are any."""
        if not self.weights.exists():
            return None, 0
        try:
            values, header = tensor_file.load(self.weights.read_bytes())
            return layout.fill(header["tree"], values), header["round"]
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(
                f"{self.weights} is damaged ({error}). Resume the run to write it again."
            ) from None

    def write_note(self, name: str, content: Mapping[str, Any]) -> None:
        text = json.dumps({"version": _VERSION, **content})
        files.write(self.path / f"{name}.json", text.encode())

    def read_note(self, name: str) -> dict[str, Any]:
        path = self.path / f"{name}.json"
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise RunError(f"{path} is damaged ({error}). Delete it to go on without.") from None

    def _refuse_if_foreign(self) -> None:
        if (self.path / _RUN).exists():
            self.settings()
        elif self.path.is_file():
            raise RunError(f"{self.path} is a file. A run needs a new or empty folder.")
        elif self.path.exists():
            for entry in self.path.iterdir():
                if entry.name not in (_LOCK, _RUN) and not entry.match(_UNFINISHED_RUN):
                    raise RunError(
                        f"{self.path} is not the folder of a run, and holds {entry.name}. "
                        "Choose a new or empty folder."
                    )

    def _refuse_if_different(self, given: Mapping[str, Any]) -> None:
        stored = self.settings()
        if "privacy" not in given:  # a guarantee that the round does not bear out is dropped
            stored.pop("privacy", None)
        if found := list(settings.differences(stored, given)):
            shown = found[:10] + [f"and {len(found) - 10} more"] * (len(found) > 10)
            by_rdp = "accountant" not in given.get("privacy", {"accountant": None})
            shown += [_BY_RDP] * (by_rdp and any("noise_multiplier" in line for line in found))
            drawn = ("initial weights", "loss on a fixed batch")
            shown += [_UNSEEDED] * any(name in line for name in drawn for line in found)
            raise RunError(
                f"The run in {self.path} has other settings or data:\n  " + "\n  ".join(shown)
                + "\nResume it with what it began with, or train in another folder."
            )  # fmt: skip
