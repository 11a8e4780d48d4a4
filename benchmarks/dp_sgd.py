"""DP-SGD on the benchmark's clients, by covey or by Opacus in a loop over the clients.

python benchmarks/dp_sgd.py mlp covey|covey-torch|opacus|opacus-ghost

`opacus` makes every row's gradient, as Opacus does by default. `opacus-ghost` is its faster mode.
"""

import argparse
import warnings

import numpy as np
from harness import Clock, workload

# A client has 60 rows on average, so its batches are as large and as many as in FedAvg's benchmark.
NOISE, CLIP, RATE, STEPS = 1.1, 1.0, 1 / 3, 3


def torch_module(name):
    import torch
    from torch import nn

    weights, layers = map(torch.from_numpy, workload.initial_weights(name)), []
    for kernel, bias in zip(weights, weights, strict=True):
        layers += [layer := nn.Linear(*kernel.shape), nn.ReLU()]
        layer.load_state_dict({"weight": kernel.T, "bias": bias})
    return nn.Sequential(*layers[:-1])


def forward(weights, x):
    for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = x @ kernel + bias
        x = x * (x > 0)
    return x @ weights[-2] + weights[-1]


def by_covey(name, data, rounds, in_torch):
    import optax

    import covey

    spec = "<x=float32[?,784],y=int32[?]>"
    clients = covey.data.FromTensorSlicesClientData(data).preprocess(lambda rows: rows.batch(20))
    module = in_torch and torch_module(name)
    clock = Clock()
    if in_torch:
        import torch

        model = covey.learning.from_torch(module, loss=torch.nn.CrossEntropyLoss(), input_spec=spec)
    else:
        model = covey.learning.FunctionalModel(
            initial_weights=workload.initial_weights(name),
            predict_on_batch=lambda weights, x, training: forward(weights, x),
            loss=optax.softmax_cross_entropy_with_integer_labels,
            input_spec=spec,
        )
    process = covey.learning.build_dp_sgd(
        model,
        optax.sgd(workload.CLIENT_LEARNING_RATE),
        noise_multiplier=NOISE,
        clip_norm=CLIP,
        sampling_rate=RATE,
        steps=STEPS,
    )
    state = process.initialize()
    for number in range(rounds):
        state, _ = process.next(state, clients.datasets(workload.cohort(name, number)))
        clock.lap()
    weights = process.get_model_weights(state)
    return clock, [w.T for w in weights.trainable.values()] if in_torch else weights


def by_opacus(name, data, rounds, ghost):
    import opacus
    import torch
    from opacus import grad_sample, optimizers
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    warnings.simplefilter("ignore")
    clients = {k: (torch.tensor(c["x"]), torch.tensor(c["y"]).long()) for k, c in data.items()}
    clock, module, loss = Clock(), torch_module(name), torch.nn.CrossEntropyLoss()
    own = list(module.parameters())
    server, sgd = (
        [w.detach().clone() for w in own],
        torch.optim.SGD(own, workload.CLIENT_LEARNING_RATE),
    )
    settings = {"noise_multiplier": NOISE, "max_grad_norm": CLIP, "expected_batch_size": 1}
    if ghost:
        module = grad_sample.GradSampleModuleFastGradientClipping(module, max_grad_norm=CLIP)
        optimizer = optimizers.DPOptimizerFastGradientClipping(sgd, **settings)
        loss = DPLossFastGradientClipping(module, optimizer, loss)
    else:
        module, optimizer = opacus.GradSampleModule(module), optimizers.DPOptimizer(sgd, **settings)
    for number in range(rounds):
        cohort = [clients[key] for key in workload.cohort(name, number)]
        examples, mean = sum(len(y) for _, y in cohort), list(map(torch.zeros_like, server))
        for x, y in cohort:
            for weight, start in zip(own, server, strict=True):
                weight.data.copy_(start)
            optimizer.expected_batch_size = RATE * len(y)
            for _ in range(STEPS):
                rows = torch.rand(len(y)) < RATE
                if rows.any():  # to skip the noise of an empty batch only helps its time
                    optimizer.zero_grad()
                    loss(module(x[rows]), y[rows]).backward()
                    optimizer.step()
            for total, weight in zip(mean, own, strict=True):
                total.add_(weight.data, alpha=len(y) / examples)
        server = mean
        clock.lap()
    return clock, [weight.numpy().T for weight in server]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["softmax", "mlp"])
    parser.add_argument("framework", choices=["covey", "covey-torch", "opacus", "opacus-ghost"])
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    library, _, variant = options.framework.partition("-")
    run = by_covey if library == "covey" else by_opacus
    clock, weights = run(options.workload, workload.clients(), options.rounds, bool(variant))
    x, y = workload.examples("t10k")
    logits = forward(weights, x)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(y)), y]
    accuracy = np.mean(logits.argmax(axis=1) == y)
    clock.report(options.framework, options.workload, accuracy, losses.mean())


if __name__ == "__main__":
    main()
