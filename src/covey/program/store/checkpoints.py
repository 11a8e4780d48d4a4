"""The last few checkpoints of a run: each a safetensors file, and JSON with its checksum."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.core.errors import InputError, RunError
from covey.formats import files
from covey.program.store import tensor_file
from covey.program.store.formats import CHECKPOINT

KEPT = 3
_SUFFIXES = ".json", ".safetensors"  # in the order of removal


class Checkpoints:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def rounds(self) -> list[int]:
        """The rounds of which a file is there, whole or not, newest first."""
        stems = {path.stem for path in self._directory.glob("*.*") if path.suffix in _SUFFIXES}
        return sorted({int(stem) for stem in stems if stem.isdecimal()}, reverse=True)

    def save(self, round_number: int, values: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
        """`facts` is JSON. Its file is written last, and so completes the checkpoint."""
        self._directory.mkdir(exist_ok=True)
        tensors = tensor_file.dump(values)
        facts = CHECKPOINT.to_json(dict(round=round_number, **facts))
        sealed = {**facts, "sha256": _checksum(tensors, facts)}
        files.write(self._path(round_number, ".safetensors"), tensors)
        files.write(self._path(round_number, ".json"), json.dumps(sealed, indent=1).encode())
        self.remove(self.rounds()[KEPT:])

    def newest(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """The values and facts of the newest checkpoint that is whole, or None if none was ever
        completed. Nothing is changed."""
        damaged = []
        for round_number in self.rounds():
            if not self._path(round_number, ".json").exists():
                continue
            try:
                values, facts = self._load(round_number)
            except (ValueError, FileNotFoundError) as error:
                damaged.append(f"The checkpoint of round {round_number} is damaged ({error}).")
                continue
            facts = dict(CHECKPOINT.from_json(facts, self._path(round_number, ".json")))
            if damaged:
                going_on = f"The run in {self._directory.parent} goes on from round {round_number}."
                warnings.warn(" ".join([*damaged, going_on]), stacklevel=2)
            return values, facts
        if damaged:
            raise RunError(
                f"{self._directory} has no whole checkpoint. {' '.join(damaged)} "
                "Restore one from a backup, or train in another folder."
            )
        return None

    def remove(self, rounds: list[int]) -> None:
        for round_number in rounds:
            for suffix in _SUFFIXES:
                self._path(round_number, suffix).unlink(missing_ok=True)

    def _load(self, round_number: int) -> tuple[dict[str, Any], dict[str, Any]]:
        facts = json.loads(self._path(round_number, ".json").read_bytes())
        tensors = self._path(round_number, ".safetensors").read_bytes()
        if not isinstance(facts, dict) or facts.pop("sha256", None) != _checksum(tensors, facts):
            raise InputError("its checksum does not match")
        if facts["round"] != round_number:
            raise InputError(f"it holds round {facts['round']}")
        return tensor_file.load(tensors)[0], facts

    def _path(self, round_number: int, suffix: str) -> Path:
        return self._directory / f"{round_number:08d}{suffix}"


def _checksum(tensors: bytes, facts: Mapping[str, Any]) -> str:
    hasher = hashlib.sha256(tensors)
    hasher.update(json.dumps(facts, sort_keys=True).encode())
    return hasher.hexdigest()
