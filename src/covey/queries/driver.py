"""Runs analyses. An analysis yields its questions, and is resumed with their answers."""

import contextlib
import types
from collections.abc import Awaitable, Generator, Sequence
from typing import Any, TypeVar

from covey.compiler.explain import explain as explain_computation
from covey.core.errors import InputTypeError
from covey.queries import rounds
from covey.queries.journal import Journal
from covey.queries.query import Question

Result = TypeVar("Result")
Steps = Generator[list[Question], list[Any], Result]


def run(analysis: Awaitable[Result], journal: Journal | None = None) -> Result:
    """Asks an analysis's questions, round by round, and returns its result.

    A `journal` keeps the answers. What it has already is not asked again, so an analysis that is
    run anew with it goes on from where it was.
    """
    with contextlib.closing(_steps(analysis)) as steps:
        answers: Any = None
        while True:
            try:
                questions = steps.send(answers)
            except StopIteration as stop:
                return stop.value
            answers = _answers(questions, journal)


@types.coroutine
def together(*analyses: Awaitable[Any]) -> Steps[list[Any]]:
    """Advances analyses or questions side by side, so that they share their rounds. To await it
    gives the list of their results."""
    results: list[Any] = [None] * len(analyses)
    with contextlib.ExitStack() as stack:
        running = {
            position: stack.enter_context(contextlib.closing(_steps(analysis)))
            for position, analysis in enumerate(analyses)
        }
        replies: dict[int, Any] = dict.fromkeys(running)
        while True:
            asked: dict[int, list[Question]] = {}
            for position, reply in replies.items():
                try:
                    asked[position] = running[position].send(reply)
                except StopIteration as stop:
                    results[position] = stop.value
            if not asked:
                return results
            answers = iter((yield [question for some in asked.values() for question in some]))
            replies = {position: [next(answers) for _ in some] for position, some in asked.items()}


@types.coroutine
def recorded(analysis: Awaitable[Result], asked: list[list[Question]]) -> Steps[Result]:
    """The same analysis, which adds the questions of each of its rounds to the list `asked`."""
    with contextlib.closing(_steps(analysis)) as steps:
        answers: Any = None
        while True:
            try:
                asked.append(steps.send(answers))
            except StopIteration as stop:
                return stop.value
            answers = yield asked[-1]


def explain(analysis: Awaitable[Any]) -> str:
    """Runs an analysis, and describes each of its rounds: what is broadcast, what a client uploads
    and whether sites mask it."""
    asked: list[list[Question]] = []
    run(recorded(analysis, asked))
    lines = []
    for number, questions in enumerate(asked, 1):
        lines.append(f"round {number} of {len(asked)}")
        for question in questions:
            stages = explain_computation(rounds.round_of([question])[0].computation())
            lines.append(f"  {question.query.name}: {question.query.sends}")
            lines += [f"    {line}" for line in stages.splitlines()[1:]]
    return "\n".join(lines)


def _steps(analysis: Any) -> Steps[Any]:
    if isinstance(analysis, types.GeneratorType | types.CoroutineType):
        return analysis  # type: ignore[return-value]
    if isinstance(analysis, Question):
        return analysis.__await__()
    raise InputTypeError(
        "Expected a question, as in query.ask(clients), or the call of an async function, but got "
        f"a {type(analysis).__name__}."
    )


def _answers(questions: Sequence[Question], journal: Journal | None) -> list[Any]:
    received: dict[Question, Any] = {}
    if journal is not None:
        received = {each: journal[each.key] for each in questions if each.key in journal}
    for batch in _batches([each for each in questions if each not in received]):
        distinct = list({each.key: each for each in batch}.values()) if batch[1:] else batch
        uploads = dict(zip(distinct, rounds.uploads_for(distinct), strict=True))
        if journal is not None:
            journal.add_round({each.key: upload for each, upload in uploads.items()})
        for each in batch:
            same = each if each in uploads else next(q for q in distinct if q.key == each.key)
            received[each] = uploads[same]
    return [rounds.answer_from(each, received[each]) for each in questions]


def _batches(questions: Sequence[Question]) -> list[list[Question]]:
    """Real sites get all their questions in one request. In a simulation that would gain nothing,
    and each question keeps the computation that was compiled for it."""
    batches: dict[object, list[Question]] = {}
    for question in questions:
        clients = question.clients
        runtime = clients.datasets().runtime
        shared = (id(runtime), tuple(clients.client_ids), clients._policy) if runtime else question
        batches.setdefault(shared, []).append(question)
    return list(batches.values())
