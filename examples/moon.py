"""MOON (Li et al., 2021): a client's representation of a batch is pulled towards the server's
model's, and away from that of its own previous model. `layer` names the representation."""

import copy

import torch
from torch.nn import functional

from covey.learning import kit


def build(model, client_optimizer, *, layer, mu=1.0, temperature=0.5, **options):
    def client_step(client):
        contrasts = []

        def train(module, batches, loss):
            server, previous = copy.deepcopy(module).eval(), copy.deepcopy(module).eval()
            kept = {**client.state.weights, **client.state.buffers}
            previous.load_state_dict({n: torch.tensor(x) for n, x in kept.items()}, strict=False)
            seen = {}
            for each in (module, server, previous):
                each.get_submodule(layer).register_forward_hook(
                    lambda _, given, output, each=each: seen.update({each: output.flatten(1)})
                )
            optimizer = client_optimizer(module.parameters())
            for batch in batches:
                optimizer.zero_grad()
                supervised = loss(batch)
                with torch.no_grad():  # the hooks note their representations
                    server(batch["x"])
                    previous(batch["x"])
                others = torch.stack([seen[server], seen[previous]], 1)
                likeness = functional.cosine_similarity(seen[module][:, None], others, 2)
                contrast = -(likeness / temperature).log_softmax(1)[:, 0].mean()
                (supervised + mu * contrast).backward()
                optimizer.step()
                contrasts.append(contrast.item())

        result = client.train_with(train)
        result = result.report(contrast=sum(contrasts) / max(len(contrasts), 1))
        return result.send(result.change, keep=result.snapshot)

    settings = {"layer": layer, "mu": mu, "temperature": temperature}
    return kit.build_algorithm(
        "moon", model, client_step, client_state=kit.Snapshot, settings=settings, **options
    )
