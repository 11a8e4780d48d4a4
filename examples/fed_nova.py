"""FedNova (Wang et al., 2020): a client that takes more steps does not pull harder.

Each client sends its change for one step. The server scales their mean by the mean number of
steps. This is the paper's rule for plain SGD at the clients.
"""

import jax

from covey.learning import kit


def client_step(client):
    result = client.train()
    steps = result.steps.astype("float32")
    return result.send({"step": jax.tree.map(lambda d: d / steps, result.change), "steps": steps})


def server_step(server, mean):
    return server.apply(jax.tree.map(lambda d: mean["steps"] * d, mean["step"]))


def build(model, client_optimizer, **options):
    options["client_optimizer"] = client_optimizer
    return kit.build_algorithm("fed_nova", model, client_step, server_step, **options)
