"""FedDF (Lin et al., 2020): after averaging, the server distils the clients' ensemble into its
model on `public` inputs without labels. The ensemble's logits are a mean, so sites can mask it."""

import torch
from torch.nn import functional

from covey.learning import kit


def build(model, client_optimizer, distiller, *, public, steps=20, batch_size=32, **options):
    def client_step(client):
        logits = []

        def predict(module, batches, loss):
            with torch.no_grad():
                logits.append(module.eval()(public))

        result = client.train()
        client.train_with(predict, result)
        return result.send({"change": result.change, "logits": logits[0]})

    def server_step(server, mean):
        teacher = torch.tensor(mean["logits"]).softmax(1)

        def distil(module):
            optimizer = distiller(module.parameters())
            for _ in range(steps):
                rows = torch.randperm(len(public))[:batch_size]
                student = module(public[rows]).log_softmax(1)
                optimizer.zero_grad()
                functional.kl_div(student, teacher[rows], reduction="batchmean").backward()
                optimizer.step()

        return server.apply(mean["change"]).train_with(distil)

    return kit.build_algorithm(
        "fed_df",
        model,
        client_step,
        server_step,
        client_optimizer=client_optimizer,
        settings={"steps of distillation": steps, "batch size of distillation": batch_size},
        **options,
    )
