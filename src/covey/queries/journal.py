"""The answers that analyses have had, so that they can be replayed without asking again."""

import base64
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from covey.formats import Format, PathLike


@dataclass
class _Answer:
    """Arrays, each in NumPy's format and then base64, or else JSON as `text`."""

    arrays: list[str] | None = None
    text: str | None = None


@dataclass
class _Round:
    answers: dict[str, _Answer]


_FORMAT = Format("covey journal", 1, _Round, cure="Delete it, and its round is asked again.")


class Journal:
    """Answers by their questions' keys. With a `folder` it has a file there for each round, and
    opens with those of earlier runs.

    It holds totals as they came, before the policy withheld any, so only its owner can read it.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        self._folder = None if folder is None else Path(folder)
        self._answers: dict[str, Any] = {}
        self.rounds = 0
        for path in sorted(self._folder.glob("round-*.json")) if self._folder else ():
            with _FORMAT.reading(path):
                self.rounds = max(self.rounds, int(path.stem.removeprefix("round-")))
            answers = _FORMAT.read(path).answers
            with _FORMAT.reading(path):
                self._answers |= {key: _decoded(answer) for key, answer in answers.items()}

    def __contains__(self, key: str) -> bool:
        return key in self._answers

    def __getitem__(self, key: str) -> Any:
        return self._answers[key]

    def clear(self) -> None:
        for path in self._folder.glob("round-*.json") if self._folder else ():
            path.unlink()
        self._answers, self.rounds = {}, 0

    def add_round(self, answers: Mapping[str, Any]) -> None:
        """Each answer is a list of arrays, or a dict that JSON can hold."""
        if self._folder:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            content = _Round({key: _encoded(answer) for key, answer in answers.items()})
            _FORMAT.write(self._folder / f"round-{self.rounds + 1:05}.json", content, private=True)
        self._answers |= answers
        self.rounds += 1


def _encoded(answer: Any) -> _Answer:
    if isinstance(answer, dict):
        return _Answer(text=json.dumps(answer))
    arrays = []
    for array in answer:
        buffer = io.BytesIO()
        np.save(buffer, array, allow_pickle=False)
        arrays.append(base64.b64encode(buffer.getvalue()).decode())
    return _Answer(arrays=arrays)


def _decoded(answer: _Answer) -> Any:
    if answer.arrays is None:
        return json.loads(answer.text or "")
    buffers = (io.BytesIO(base64.b64decode(text)) for text in answer.arrays)
    return [np.load(buffer, allow_pickle=False) for buffer in buffers]
