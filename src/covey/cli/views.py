"""Each command's result, as people read it. `--json` prints the same result whole."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from covey.cli.terminal import Share, cell, heading, remark, say, table

Result = Mapping[str, Any]

_CLIENTS = 20  # of more than so many, only some are listed
_SCORES = {
    "num_examples": "rows",
    "accuracy": "accuracy",
    "baseline_accuracy": "baseline",
    "auc": "AUC",
    "rmse": "RMSE",
    "baseline_rmse": "baseline",
    "mae": "MAE",
}
_SHARES = ("accuracy", "baseline_accuracy", "auc", "skew")
_SCORED = {
    "held-out": "Rows that the model was not trained on",
    "new": "All rows, of clients that were not in training (copies of its rows would go unnoticed)",
    "perhaps trained on": "Rows of which some may have been trained on",
    "trained on": "All rows, most of which were trained on",
}


def top_words(words: list[tuple[str, int]], counted: str) -> None:
    if words:
        table(("word", counted), words)
    else:
        say("There are no words to show.")


def inspection(result: Result) -> None:
    clients, label, sizes = result["clients"], result.get("label"), result["sizes"]
    say(f"{_counted(result['rows'], 'row')} at {_counted(len(clients), 'client')}", "bold")
    say(
        f"A client has {sizes['min']:,} to {sizes['max']:,}; the median is {cell(sizes['median'])}."
    )
    say()
    header, order = ["client", "rows"], "rows"
    if label:
        header, order = [*header, "skew", "mean" if "mean" in label else "labels"], "skew"
    shown = _some(clients, lambda found: -found.get(order, 0))
    table(header, ([name, *_pick(clients[name], *header[1:])] for name in shown))
    _rest(clients, shown, "the most skewed" if label else "the largest")
    if label:
        name = f"The label {label['name']!r}"
        if "mean" in label:
            say(f"{name} has the mean {cell(label['mean'])}. Skew is the gap to it, in deviations.")
        else:
            say(f"{name} is {_brief(label['counts'])}.")
            say("Skew is the share of a client's labels that would have to change to match that.")
    say()
    columns = result["columns"]
    table(
        ("column", "holds", "missing", "values"),
        ((name, c["kind"], c.get("missing"), _values(c)) for name, c in columns.items()),
    )
    for name, column in columns.items():
        if "left_out" in column:
            say(f"Training leaves out {name!r}: {column['left_out']}.")


def statistics(result: Result) -> None:
    for index, (group, found) in enumerate(result.get("groups", {None: result}).items()):
        if index:
            say()
        title = "" if group is None else f"{result['by']} = {group or '(missing)'}: "
        size = f"{_counted(found['rows'], 'row')} at {_counted(found['clients'], 'client')}"
        say(title + size, "bold")
        columns = found["columns"].items()
        numbers = [
            (name, *_pick(c, "missing", "mean", "deviation", "min"), *c["quartiles"], c["max"])
            for name, c in columns
            if c["kind"] == "numbers"
        ]
        text = [
            (name, c["missing"], c["distinct"], _brief(c["commonest"]))
            for name, c in columns
            if c["kind"] == "text"
        ]
        for header, rows in (
            (("column", "missing", "mean", "sd", "min", "25%", "50%", "75%", "max"), numbers),
            (("column", "missing", "distinct", "commonest"), text),
        ):
            if rows:
                say()
                table(header, rows)


def training(result: Result) -> None:
    settings, rows = result["settings"], result["rows"]
    what = _listed(result["classes"]) if "classes" in result else "a number"
    say(f"Trained a model of {result['label']!r} ({what}) in {result['run']}", "bold")
    say(
        f"{settings['model']}, {settings['algorithm']}, {settings['aggregator']}: "
        f"{_counted(result['rounds'], 'round')} on {_counted(rows['train'], 'row')} at "
        f"{_counted(settings['clients'], 'client')}."
    )
    if done := result["resumed_after"]:
        say(f"The folder had {_counted(done, 'round')} already.")
    say(f"It uses {_counted(len(result['features']), 'column')}: {_listed(result['features'])}.")
    _scores(result, _SCORED["held-out"])
    if privacy := result["privacy"]:
        heading(f"Privacy: epsilon {privacy['epsilon']:.4g} at delta {privacy['delta']:g}")
        say(f"It covers the weights, when {privacy['neighbours']}, by {privacy['bound']}.")
        say("It does not cover:")
        for name in privacy["unprotected"]:
            say(f"  - {name}")


def evaluation(result: Result) -> None:
    rounds = _counted(result["rounds"], "round")
    say(f"The model of {result['label']!r} in {result['run']}, after {rounds}", "bold")
    _scores(result, _SCORED[result["scored"]])


def gaps(result: Result) -> None:
    if missing := result["missing_cells"]:
        remark("Note", f"Missing cells, filled in: {_brief(missing)}.")
    if unseen := result["unseen_cells"]:
        remark("Note", f"Categories that the model does not know, filled in: {_brief(unseen)}.")


def _scores(result: Result, title: str) -> None:
    gaps(result)
    heading(title)
    clients, keys = result["clients"], [key for key in _SCORES if key in result["overall"]]
    shown = _some(
        clients, lambda found: found["accuracy"] if "accuracy" in found else -found["rmse"]
    )
    rows = [("(all)", result["overall"]), *((name, clients[name]) for name in shown)]
    table(
        ["client", *map(_SCORES.__getitem__, keys)],
        ([name, *_pick(row, *keys)] for name, row in rows),
    )
    _rest(clients, shown, "the worst")
    kind = "commonest class" if "classes" in result else "mean"
    answer = repr(result["baseline"]) if "classes" in result else cell(result["baseline"])
    say(f"The baseline always answers {answer}, the {kind} in training.")


def _some(clients: Result, order: Callable[[Any], float]) -> list[str]:
    if len(clients) <= _CLIENTS:
        return list(clients)
    return sorted(clients, key=lambda name: order(clients[name]))[: _CLIENTS // 2]


def _rest(clients: Result, shown: list[str], which: str) -> None:
    if len(shown) < len(clients):
        say(f"These are {which} of {len(clients):,} clients; --json has them all.")
    say()


def _values(column: Result) -> str:
    if column["kind"] == "text":
        return f"{column['distinct']:,} different: {_short(', '.join(column['commonest']), 40)}"
    return f"{cell(column['min'])} to {cell(column['max'])}" if column.get("count") else ""


def _brief(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return _listed((f"{_short(name)} ({count:,})" for name, count in value.items()), 8, str)


def _listed(names: Iterable[str], most: int = 15, show: Any = None) -> str:
    shown = list(map(show or _short, names))
    return ", ".join(shown[:most]) + f" and {len(shown) - most} more" * (len(shown) > most)


def _short(text: str, most: int = 30) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def _pick(found: Result, *keys: str) -> list[Any]:
    return [Share(found[k]) if k in _SHARES and k in found else _brief(found.get(k)) for k in keys]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
