"""Ditto (Li et al., 2021): beside FedAvg, each client trains a personal model that is pulled
towards the shared one. `process.get_model_weights(state, client_id=...)` gives it."""

from covey.learning import kit


def build(model, client_optimizer, *, strength, **options):
    def client_step(client):
        result = client.train()
        personal = client.train(client.state, pull=strength, toward=client.weights)
        return result.send(result.change, keep=personal.snapshot)

    return kit.build_algorithm(
        "ditto",
        model,
        client_step,
        client_optimizer=client_optimizer,
        client_state=kit.Snapshot,
        client_weights=lambda weights, shared, personal: personal,
        settings={"strength": strength},
        **options,
    )
