"""The files of a run. docs/training.md describes their format."""

import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from covey.core.errors import RunError
from covey.formats import Format, PathLike, files, records
from covey.formats.records import Record
from covey.program.store import formats, layout, settings, tensor_file
from covey.program.store.checkpoints import Checkpoints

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
        self._frozen = self.path / "frozen.safetensors"
        self._frozen_written = ""  # the hash of what this object has written there
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @contextlib.contextmanager
    def claimed(self, given: Mapping[str, Any]) -> Iterator[None]:
        """Locks the folder for a run with these settings, which it makes or checks."""
        self._refuse_if_foreign()
        self.path.mkdir(parents=True, exist_ok=True)
        if "privacy" in given:  # its checkpoints hold the keys of its cohorts and its noise
            with contextlib.suppress(OSError):  # some network drives have no modes
                self.path.chmod(0o700)
        with self._locked():
            if self.has_begun():
                self._refuse_if_different(given)
            else:  # no round has ended here, so a call that failed at once may be corrected
                self.checkpoints.remove([0])
                self._write_settings(given)
            for place in ("", "checkpoints/"):
                for leftover in self.path.glob(f"{place}*{files.UNFINISHED}"):
                    leftover.unlink(missing_ok=True)
            yield

    def has_begun(self) -> bool:
        """Whether a round has ended here."""
        return any(self.checkpoints.rounds()) or bool(self.history()) or self.weights.exists()

    def settings(self) -> dict[str, Any]:
        path = self.path / _RUN
        try:
            text = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise RunError(f"{self.path} is not the folder of a run: it has no {_RUN}.") from None
        with formats.RUN.reading(path):
            run = json.loads(text)
        if not formats.RUN.claims(run):
            raise RunError(f"{self.path} is not the folder of a run: its {_RUN} is not covey's.")
        return formats.RUN.from_json(run, path)["settings"]

    def migrate_custom(self, kind: Format[Any]) -> None:
        """Brings the custom settings, which are of this format, to its present version, so that
        they compare equal with those of a call that resumes the run."""
        with self._locked():
            stored = self.settings()
            custom = kind.to_json(kind.from_json(stored.get("custom"), self.path / _RUN))
            if custom != stored["custom"]:
                self._write_settings(stored | {"custom": custom})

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
        """Frozen weights that outweigh the others go to a file of their own, once."""
        values = layout.Layout(weights).take_apart(weights)
        header: Any = {"round": round_number, "tree": layout.describe(weights)}
        frozen = tensor_file.frozen_in(values)
        rest = {name: value for name, value in values.items() if name not in frozen}
        if _size(frozen) > _size(rest):
            values = rest
            header["frozen"] = tensor_file.digest(frozen)
            if self._frozen_written != header["frozen"]:
                frozen_header = formats.WEIGHTS.to_json(header | {"tree": None})
                tensor_file.write(self._frozen, frozen, frozen_header)
                self._frozen_written = header["frozen"]
        files.write(self.weights, tensor_file.dump(values, formats.WEIGHTS.to_json(header)))

    def read_weights(self) -> tuple[Any, int]:
        """The weights in plain containers and their round, or None and 0 before there are any."""
        if not self.weights.exists():
            return None, 0
        with formats.WEIGHTS.reading(self.weights):
            values, stored = tensor_file.load(self.weights.read_bytes())
            header = formats.WEIGHTS.from_json(stored, self.weights)
            if "frozen" in header:
                values |= self._read_frozen(header["frozen"])
            return layout.fill(header["tree"], values), header["round"]

    def _read_frozen(self, digest: str) -> dict[str, Any]:
        if not self._frozen.exists():
            raise ValueError(f"{self._frozen.name} is missing")
        values, header = tensor_file.load(self._frozen.read_bytes())
        if header["frozen"] != digest:
            raise ValueError(f"{self._frozen.name} is of other weights")
        return values

    def write_note(self, name: str, content: Mapping[str, Any]) -> None:
        formats.NOTE.write(self.path / f"{name}.json", dict(content))

    def read_note(self, name: str, kind: Format[Any] = formats.NOTE) -> dict[str, Any]:
        path = self.path / f"{name}.json"
        return kind.read(path) if path.exists() else {}

    def _locked(self) -> contextlib.AbstractContextManager[Any]:
        """The lock is the operating system's, so it ends with the process, however that ends."""
        import filelock

        try:
            return filelock.FileLock(self.path / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise RunError(
                f"Another run is writing to {self.path}. Wait for it, or choose another folder."
            ) from None

    def _write_settings(self, given: Mapping[str, Any]) -> None:
        run = formats.RUN.to_json({"settings": dict(given)})
        files.write(self.path / _RUN, json.dumps(run, indent=1).encode())  # a setting may be inf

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
        changed = list(settings.differences(stored, given))
        if not changed:
            return
        lines = list(map(str, changed[:10]))
        if len(changed) > 10:
            lines.append(f"and {len(changed) - 10} more")
        keys = {key for each in changed for key in each.path}
        if "aggregator" in keys and stored.get("privacy", {}).get("accountant") == "rdp":
            lines.append(_BY_RDP)
        if keys & {"initial weights", "loss on a fixed batch"}:
            lines.append(_UNSEEDED)
        listed = "\n  ".join(lines)
        raise RunError(
            f"The run in {self.path} has other settings or data:\n  {listed}\n"
            "Resume it with what it began with, or train in another folder."
        )


def _size(values: Mapping[str, Any]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values.values())
