"""`covey demo`: the three jobs, on data that needs no download."""

from importlib import resources
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import optax

from covey import analytics, data, learning, program
from covey.report.terminal import Terminal, progress_bar
from covey.report.wording import Share

CLIENTS, CLIENTS_PER_ROUND, ROUNDS, BATCH = 20, 10, 60, 10


def run() -> dict[str, Any]:
    texts = {topic: {"text": [text]} for topic, text in topics.items()}
    words = analytics.top_k_words(data.FromTensorSlicesClientData(texts), k=10)
    return {"digits": _learn_digits(), "words": {"clients": len(texts), "top": words}}


def show(result: dict[str, Any]) -> None:
    page, digits, words = Terminal(), result["digits"], result["words"]
    page.say("Federated training and evaluation", "bold")
    page.say(
        f"{digits['rows']:,} handwritten digits (UCI; Alpaydin and Kaynak, 1998) are split "
        f"unevenly among {CLIENTS} clients. In each round {CLIENTS_PER_ROUND} of them train, and "
        f"only the change in the weights leaves them. They test on {digits['test_rows']} digits "
        "that they held out."
    )
    page.say()
    rows = ((s["round"], *map(Share, (s["loss"], s["accuracy"]))) for s in digits["scores"])
    page.table(("round", "test loss", "test accuracy"), rows)
    page.heading("Federated analytics")
    page.say(f"The commonest words in Python's {words['clients']} help topics, a client each.")
    page.say()
    page.table(("word", "count"), words["top"])
    page.heading("Next, with your own table")
    page.say("covey inspect FILE --client COLUMN")
    page.say("covey train FILE --client COLUMN --label COLUMN --out RUN")


def _learn_digits() -> dict[str, Any]:
    with resources.as_file(resources.files(__name__) / "digits.csv.gz") as path:
        rows = np.loadtxt(path, np.int32, delimiter=",")
    pooled = {"x": rows[:, :64].astype(np.float32) / 16, "y": rows[:, 64]}
    clients = data.partition_dirichlet(pooled, CLIENTS, label="y", alpha=0.5, min_size=10)
    train, test = (
        part.preprocess(lambda dataset: dataset.batch(BATCH))
        for part in data.split_within_clients(clients)
    )
    model = learning.FunctionalModel(
        initial_weights={"w": np.zeros((64, 10), np.float32), "b": np.zeros(10, np.float32)},
        predict_on_batch=lambda weights, x, training: x @ weights["w"] + weights["b"],
        loss=optax.softmax_cross_entropy_with_integer_labels,
        metrics={"accuracy": lambda logits, y: logits.argmax(-1) == y},
        input_spec=train.element_type,
    )
    scores = []
    with progress_bar("Training", ROUNDS) as advance:
        process = learning.build_fed_avg(model, client_optimizer=optax.sgd(0.5))
        evaluate = learning.build_federated_evaluation(model)
        sampler = program.ClientIdDataSource(clients.client_ids, seed=0).iterator()
        state = process.initialize()
        for number in range(ROUNDS + 1):
            if number in (0, 1, 5, 20, ROUNDS):
                found = evaluate(process.get_model_weights(state), test.datasets())["eval"]
                scores.append({"round": number, **found})
            if number < ROUNDS:
                state, _ = process.next(state, train.datasets(sampler.select(CLIENTS_PER_ROUND)))
                advance()
    return {"rows": len(rows), "test_rows": scores[-1]["num_examples"], "scores": scores}
