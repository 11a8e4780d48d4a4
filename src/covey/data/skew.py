"""How far one client's labels are from everyone's."""

from collections.abc import Mapping


def skew(counts: Mapping[str, int], mix: Mapping[str, float]) -> float:
    """The total variation distance between a client's labels and `mix`."""
    size = sum(counts.values())
    return sum(max(count / size - mix.get(label, 0), 0.0) for label, count in counts.items())
