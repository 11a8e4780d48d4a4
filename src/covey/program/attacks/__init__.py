"""Attacks by chosen clients, to test defences in simulation. Give one to `train` as `attack`."""

from covey.program.attacks.base import Attack, Knowledge
from covey.program.attacks.known import (
    add_noise,
    backdoor,
    flip_labels,
    little_is_enough,
    scale_update,
)

__all__ = [
    "Attack",
    "Knowledge",
    "add_noise",
    "backdoor",
    "flip_labels",
    "little_is_enough",
    "scale_update",
]
