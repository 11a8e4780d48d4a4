"""`covey top-words`."""

from pathlib import Path

from covey import analytics
from covey.cli import reading, terminal
from covey.cli.options import Budget, Columns, Format

_VOTES = 10  # words for each client: more of them reach rarer words, but need more noise


def top_words(
    path: Path, client: str | None, text: str, k: int, budget: Budget, form: Format
) -> list[tuple[str, int]]:
    clients = reading.read(path, client, form, Columns(select=[text], categorical=[text]))
    if budget.epsilon is None or budget.delta is None:
        return analytics.top_k_words(clients, k)
    privacy = analytics.Privacy(epsilon=budget.epsilon, delta=budget.delta, per_client=_VOTES)
    found = analytics.private_heavy_hitters(clients, k, privacy=privacy)
    terminal.remark(
        "Privacy",
        f"epsilon {budget.epsilon:g} at delta {budget.delta:g}, for each client, each time this "
        f"is run. A count is the number of clients that have the word among their {_VOTES} "
        f"commonest, with noise of deviation {found.stddev:.3g}. Only words above "
        f"{found.threshold:.0f} are shown. Messages about the file are not covered.",
    )
    return found.words
