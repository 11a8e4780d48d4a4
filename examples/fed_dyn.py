"""FedDyn (Acar et al., 2021): a linear term, kept by each client, lines up the clients' optima."""

from jax.tree import map as each

from covey.learning import kit


def build(model, client_optimizer, *, alpha, num_clients, **options):
    def client_step(client):  # its state is the paper's gradient term, negated
        result = client.train(pull=alpha, offset=client.state)
        kept = each(lambda g, d: g + alpha * d, client.state, result.change)
        return result.send(result.change, keep=kept)

    def server_step(server, change):
        share = server.total_weight / num_clients
        h = each(lambda h, d: h - alpha * share * d, server.state, change)
        return server.apply(each(lambda d, h: d - h / alpha, change, h)).replace(state=h)

    def zeros(weights):
        return each(lambda w: 0 * w, weights)

    options |= {"client_optimizer": client_optimizer, "weighting": "uniform"}
    options |= {"client_state": zeros, "server_state": zeros, "num_clients": num_clients}
    options |= {"settings": {"alpha": alpha}}
    return kit.build_algorithm("fed_dyn", model, client_step, server_step, **options)
