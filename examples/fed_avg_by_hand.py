"""Federated averaging from covey's public operators alone. It runs as fast as `build_fed_avg`."""

import jax
import jax.numpy as jnp

import covey


def build(initial_weights, loss_fn, learning_rate, input_spec):
    """`loss_fn(weights, batch)` gives one loss for each example, from that example alone."""

    def sgd_step(weights, batch, mask):
        gradient = jax.grad(lambda w: loss_fn(w, batch).mean(where=mask))(weights)
        return jax.tree.map(lambda w, g: w - learning_rate * g, weights, gradient)

    def train(weights, data):
        return data.reduce_padded(weights, sgd_step), jnp.float32(data.num_examples)

    @covey.federated_computation
    def initialize():
        return covey.federated_value(initial_weights, covey.SERVER)

    data_type = covey.FederatedType(covey.SequenceType(input_spec), covey.CLIENTS)

    @covey.federated_computation(initialize.type_signature.result, data_type)
    def fed_avg(weights, data):
        trained, sizes = covey.federated_map(train, (covey.federated_broadcast(weights), data))
        return covey.federated_mean(trained, weight=sizes)

    return covey.templates.IterativeProcess(initialize, fed_avg)


if __name__ == "__main__":
    points = {"a": [0.0, 1.0, 2.0], "b": [-1.0, -2.0], "c": [0.5]}
    on_a_line = {name: {"x": xs, "y": [3 * x + 1 for x in xs]} for name, xs in points.items()}
    clients = covey.data.FromTensorSlicesClientData(on_a_line).preprocess(lambda ds: ds.batch(2))

    def squared_error(line, batch):
        return (line["slope"] * batch["x"] + line["offset"] - batch["y"]) ** 2

    process = build({"slope": 0.0, "offset": 0.0}, squared_error, 0.1, clients.element_type)
    line = process.initialize()
    for _ in range(50):
        line = process.next(line, clients.datasets())
    print(covey.explain(process.next))
    print("y = {slope:.2f} x + {offset:.2f}".format(**line))
