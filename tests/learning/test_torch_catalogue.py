"""Ordinary PyTorch models, losses and optimisers, against PyTorch's own training loop."""

import copy
import random
import re
import types

import jax
import numpy as np
import pytest
from learning.catalogue import (
    CLASSES,
    IMAGES,
    NUMBERS,
    SERIES,
    TABLE,
    TOKENS,
    WEIGHTS,
    batches,
    client,
    evaluated,
    mean_over_rows,
    one_round,
    same,
)

import covey
from covey import learning

pytestmark = pytest.mark.slow


@pytest.fixture
def t(need):
    torch = need("torch")
    torch.manual_seed(0)
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self, forward, **layers):
            super().__init__()
            self.run = forward
            for name, layer in layers.items():
                setattr(self, name, layer)

        def forward(self, x):
            return self.run(self, x)

    def mlp(*middle, out=3):
        return nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, out))

    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)

    tools = {"torch": torch, "nn": nn, "F": nn.functional, "optim": torch.optim, "need": need}
    return types.SimpleNamespace(Net=Net, mlp=mlp, sgd=sgd, **tools)


def tensors(t, batch):
    return jax.tree.map(
        lambda x: t.torch.tensor(x.astype(int) if x.dtype.kind == "i" else x), batch
    )


class Both:
    """A module, that an optimiser can also take for its parameters."""

    def __init__(self, module):
        self.named_parameters, self.get_submodule = module.named_parameters, module.get_submodule

    def __iter__(self):
        return (parameter for _, parameter in self.named_parameters())


def agree(t, module, columns, own_loss, model, optimizer, epochs=1):
    """Trains `module` in a plain loop, and a copy in covey."""
    weights, reported = one_round(model, optimizer, columns, epochs=epochs)
    made, losses = optimizer(Both(module)), []
    made = made if isinstance(made, dict | tuple) else (made,)
    names = ("optimizer", "scheduler")
    recipe = made if isinstance(made, dict) else dict(zip(names, made, strict=False))
    for _ in range(epochs):
        for batch in batches(columns):
            seen = []

            def closure(batch=batch, seen=seen):
                module.zero_grad()
                seen.append(own_loss(tensors(t, batch)))
                seen[-1].backward()
                if "clip_norm" in recipe:
                    t.nn.utils.clip_grad_norm_(module.parameters(), recipe["clip_norm"])
                return seen[-1]

            recipe["optimizer"].step(closure)
            losses.append(seen[0].item())
            if "scheduler" in recipe and "interval" not in recipe:
                recipe["scheduler"].step()
        if "interval" in recipe:
            recipe["scheduler"].step()
    own = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, value in (weights.trainable | weights.non_trainable).items():
        same(value, own.pop(name).detach())
    assert not own
    return reported, mean_over_rows(losses)


def residual(t, norm):
    nn = t.nn
    return t.Net(
        lambda m, x: m.head(m.body(x := m.stem(x.permute(0, 3, 1, 2))).add(x).relu().mean((2, 3))),
        stem=nn.Conv2d(2, 4, 3, padding=1),
        body=nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), norm),
        head=nn.Linear(4, 3),
    )


def tied(t):
    net = t.Net(lambda m, x: m.out(m.table(x).mean(1)), table=t.nn.Embedding(9, 4, padding_idx=0))
    net.out = t.nn.Linear(4, 9)
    net.out.weight = net.table.weight
    return net


def changed(module, change):
    change(module)
    return module


def pruned(t):
    prune = t.need("torch.nn.utils.prune")
    return changed(t.mlp(), lambda m: prune.l1_unstructured(m[0], "weight", 0.5))


def recurrent(t, kind):
    layer = kind(4, 5, 2, batch_first=True, bidirectional=True)
    return t.Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=layer, head=t.nn.Linear(10, 3))


def transformer(t):
    layer = t.nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    return t.Net(lambda m, x: m.head(m.layer(x).mean(1)), layer=layer, head=t.nn.Linear(4, 3))


def convolutional(t):
    nn = t.nn
    return nn.Sequential(
        nn.Conv2d(6, 4, (3, 1)), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    )


def decoding(t):
    nn = t.nn
    return nn.Sequential(
        nn.ConvTranspose2d(6, 4, 3, 2),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Tanh(),
        nn.ConvTranspose2d(4, 3, 2, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


MODULES = {
    "decoder": (decoding, IMAGES),
    "mlp": (lambda t: t.mlp(), TABLE),
    "batch norm": (lambda t: t.mlp(t.nn.BatchNorm1d(8)), TABLE),
    "frozen batch norm": (lambda t: t.mlp(t.nn.BatchNorm1d(8).eval()), TABLE),
    "frozen layer": (lambda t: t.mlp(t.nn.Linear(8, 8).requires_grad_(False)), TABLE),
    "cnn": (convolutional, IMAGES),
    "resnet, batch norm": (lambda t: residual(t, t.nn.BatchNorm2d(4)), IMAGES),
    "resnet, group norm": (lambda t: residual(t, t.nn.GroupNorm(2, 4)), IMAGES),
    "lstm": (lambda t: recurrent(t, t.nn.LSTM), SERIES),
    "gru": (lambda t: recurrent(t, t.nn.GRU), SERIES),
    "transformer": (transformer, SERIES),
    "tied embedding": (tied, TOKENS),
    "weight norm": (
        lambda t: t.mlp(t.nn.utils.parametrizations.weight_norm(t.nn.Linear(8, 8))),
        TABLE,
    ),
    "old weight norm": (lambda t: t.mlp(t.nn.utils.weight_norm(t.nn.Linear(8, 8))), TABLE),
    "spectral norm": (
        lambda t: t.mlp(t.nn.utils.parametrizations.spectral_norm(t.nn.Linear(8, 8))),
        TABLE,
    ),
    "orthogonal": (
        lambda t: t.mlp(t.nn.utils.parametrizations.orthogonal(t.nn.Linear(8, 8))),
        TABLE,
    ),
    "pruned": (pruned, TABLE),
    "gradient hook": (
        lambda t: changed(
            t.mlp(), lambda m: m[0].weight.register_hook(lambda g: g.clamp(-0.01, 0.01))
        ),
        TABLE,
    ),
}


def adapted(module, columns, engine="native", **options):
    spec = client(columns).element_type
    return learning.from_torch(module, input_spec=spec, engine=engine, **options)


def check(t, module, loss, columns, optimizer=None, epochs=1, engine="native"):
    model = adapted(module, columns, engine, loss=loss)

    def own_loss(batch):
        return loss(module(batch["x"]), batch["y"])

    return agree(t, module, columns, own_loss, model, optimizer or t.sgd, epochs)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", MODULES)
def test_modules(t, name):
    build, x = MODULES[name]
    same(*check(t, build(t), t.nn.CrossEntropyLoss(), {"x": x, "y": CLASSES}))


@pytest.mark.parametrize(
    "name",
    [
        "decoder",
        "batch norm",
        "frozen layer",
        "resnet, batch norm",
        "resnet, group norm",
        "lstm",
        "transformer",
    ],
)
def test_compiled_modules(t, name):
    build, x = MODULES[name]
    same(*check(t, build(t), t.nn.CrossEntropyLoss(), {"x": x, "y": CLASSES}, engine="compiled"))


LOSSES = {
    "smoothed": (lambda t: t.nn.CrossEntropyLoss(label_smoothing=0.1), CLASSES),
    "summed": (lambda t: t.nn.CrossEntropyLoss(reduction="sum"), CLASSES),
    "function": (lambda t: t.F.cross_entropy, CLASSES),
    "mse": (lambda t: t.nn.MSELoss(), np.tile(NUMBERS, 3)),
    "bce": (
        lambda t: t.nn.BCEWithLogitsLoss(pos_weight=t.torch.ones(3) * 2),
        np.float32(TABLE[:, :3] > 0),
    ),
    "own": (lambda t: lambda out, y: (out.softmax(1) - y).abs().mean(), TABLE[:, :3]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(t, name):
    build, y = LOSSES[name]
    same(*check(t, t.mlp(), build(t), {"x": TABLE, "y": y}))


@pytest.mark.parametrize("engine", ["native", "compiled"])
def test_a_weighted_mean_is_pooled_as_pytorch_would_pool_it(t, engine):
    options = {"weight": t.torch.tensor([1.0, 9.0, 0.5]), "ignore_index": 0}
    module, columns = t.mlp(), {"x": TABLE, "y": CLASSES}

    def loss(output, label):
        return t.F.cross_entropy(output, label, **options)

    model = adapted(module, columns, engine, loss=loss)
    whole = loss(module(t.torch.tensor(TABLE)), t.torch.tensor(CLASSES).long())
    same(evaluated(model, *map(client, batches(columns)))["loss"], whole.item())
    process = learning.build_fed_sgd(model, t.need("optax").sgd(1.0))
    state, _ = process.next(process.initialize(), [client(columns)])
    [slope] = t.torch.autograd.grad(whole, module[0].bias)
    same(process.get_model_weights(state).trainable["0.bias"], (module[0].bias - slope).detach())
    agree(t, module, columns, lambda b: loss(module(b["x"]), b["y"]), model, t.sgd)


def grouped(t, module):
    named = list(module.named_parameters())
    groups = [
        {"params": [p for n, p in named if "bias" in n], "weight_decay": 0.0, "lr": 0.2},
        {"params": [p for n, p in named if "bias" not in n]},
    ]
    return t.optim.AdamW(groups, lr=0.01, weight_decay=0.5)


def scheduled(t, parameters, **more):
    optimizer = t.sgd(parameters)
    scheduler = t.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return (
        {"optimizer": optimizer, "scheduler": scheduler, **more} if more else (optimizer, scheduler)
    )


OPTIMIZERS = {
    "adam": lambda t, p: t.optim.Adam(p, 0.01, weight_decay=0.1, amsgrad=True),
    "adamw": lambda t, p: t.optim.AdamW(p, 0.01),
    "nesterov": lambda t, p: t.optim.SGD(p, 0.1, 0.9, weight_decay=0.1, nesterov=True),
    "rmsprop": lambda t, p: t.optim.RMSprop(p, 0.01, momentum=0.5, centered=True),
    "adagrad": lambda t, p: t.optim.Adagrad(p, 0.1, lr_decay=0.1),
    "groups by name": grouped,
    "one layer": lambda t, p: t.sgd(p.get_submodule("2").parameters()),
    "scheduler": scheduled,
    "scheduler by epoch": lambda t, p: scheduled(t, p, interval="epoch"),
    "clipping": lambda t, p: {"optimizer": t.sgd(p), "clip_norm": 0.1},
    "lbfgs": lambda t, p: t.optim.LBFGS(p, max_iter=2, line_search_fn="strong_wolfe"),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(t, name):
    def optimizer(parameters):
        return OPTIMIZERS[name](t, parameters)

    same(*check(t, t.mlp(), t.nn.CrossEntropyLoss(), {"x": TABLE, "y": CLASSES}, optimizer, 2))


@pytest.mark.parametrize("name", ["nesterov", "adam"])
@pytest.mark.parametrize("rows", [2, 4])
def test_a_weight_that_only_some_batches_reach_is_stepped_as_in_pytorch(t, name, rows):
    def forward(m, x):
        return m.always(x) + (m.sometimes(x) if len(x) == rows else 0)

    module = t.Net(forward, always=t.nn.Linear(5, 3), sometimes=t.nn.Linear(5, 3))
    columns, optimizer = {"x": TABLE, "y": CLASSES}, lambda own: OPTIMIZERS[name](t, own)
    same(*check(t, module, t.nn.CrossEntropyLoss(), columns, optimizer, 2))


def test_sparse_gradients_are_stepped_as_in_pytorch(t):
    module = t.Net(lambda m, x: m.table(x).mean(1), table=t.nn.Embedding(9, 3, sparse=True))
    same(*check(t, module, t.nn.CrossEntropyLoss(), {"x": TOKENS, "y": CLASSES}))


def hugging_face(t, name):
    transformers = t.need("transformers")
    columns = {"input_ids": TOKENS, "attention_mask": np.int32(TOKENS > 0)}
    if name == "gpt2":
        drops = {
            "resid_pdrop": 0,
            "embd_pdrop": 0,
            "attn_pdrop": 0,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }
        config = transformers.GPT2Config(
            vocab_size=9, n_embd=8, n_layer=1, n_head=2, n_positions=8, **drops
        )
        labels = np.int32(np.where(TOKENS > 0, TOKENS, -100))
        return transformers.GPT2LMHeadModel(config), columns | {"labels": labels}
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    drops = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=9, num_labels=3, **sizes, **drops)
    return transformers.BertForSequenceClassification(config), columns | {"labels": CLASSES}


@pytest.mark.parametrize("name", ["gpt2", "bert"])
@pytest.mark.parametrize("engine", ["native", "compiled"])
def test_named_inputs_and_a_loss_in_the_output(t, name, engine):
    module, columns = hugging_face(t, name)
    options = {"input_spec": client(columns).element_type, "engine": engine}
    accuracy = {"accuracy": learning.metrics.accuracy()}
    model = learning.from_torch(module, metrics=accuracy if name == "bert" else None, **options)
    whole, found = module(**tensors(t, columns)), evaluated(model, client(columns))
    same(found["loss"], whole.loss.item())
    if name == "bert":
        same(found["accuracy"], np.mean(whole.logits.argmax(1).numpy() == CLASSES))
    else:
        with pytest.raises(TypeError, match="next token"):
            learning.from_torch(module, metrics=accuracy, **options)
    agree(t, module, columns, lambda batch: module(**batch).loss, model, t.sgd)


@pytest.mark.parametrize("x", [(TABLE, NUMBERS), {"b": NUMBERS, "a": TABLE}], ids=["tuple", "dict"])
def test_several_inputs_a_sample_weight_and_a_penalty(t, x):
    class Two(t.nn.Linear):
        def forward(self, a, b):
            return super().forward(a) * b

    def loss(output, label, module):
        return t.F.cross_entropy(output, label, reduction="none") + module.weight.square().sum()

    def own_loss(batch):
        a, b = batch["x"].values() if isinstance(x, dict) else batch["x"]
        return (loss(module(a, b), batch["y"], module) * batch["sample_weight"]).mean()

    module, columns = Two(5, 3), {"x": x, "y": CLASSES, "sample_weight": WEIGHTS}
    model = adapted(module, columns, "compiled" if isinstance(x, dict) else "native", loss=loss)
    same(*agree(t, module, columns, own_loss, model, t.sgd))


def test_each_batch_has_its_own_length(t):
    module = t.Net(lambda m, x: m.head(x.sum(1, keepdim=True)), head=t.nn.Linear(1, 1))
    spec = "<x=float32[?,?],y=float32[?,1]>"
    model = learning.from_torch(module, loss=t.nn.MSELoss(), input_spec=spec)
    own = [
        {"x": TABLE[a:b, :n], "y": NUMBERS[a:b]} for a, b, n in ((0, 1, 2), (1, 4, 5), (4, 10, 3))
    ]
    cohort, ends = [own[:2], own[2:]], []
    for data in cohort:
        local = copy.deepcopy(module)
        optimizer = t.sgd(local.parameters())
        for batch in tensors(t, data):
            optimizer.zero_grad()
            t.F.mse_loss(local(batch["x"]), batch["y"]).backward()
            optimizer.step()
        ends.append(local.head.bias.item())
    process = learning.build_fed_avg(model, t.sgd)
    state, metrics = process.next(process.initialize(), cohort)
    same(process.get_model_weights(state).trainable["head.bias"], np.average(ends, weights=[4, 6]))
    assert metrics["train"]["num_examples"] == evaluated(model, *cohort)["num_examples"] == 10


def test_a_modules_attributes_and_generators_are_each_clients_own(t):
    def forward(module, x):
        module.calls += 1
        return module.head(x) * module.calls + module.rng.normal() * (module.calls == 1)

    module = t.Net(forward, head=t.nn.Linear(5, 1), calls=0, rng=np.random.default_rng(0))
    data = client({"x": TABLE, "y": NUMBERS})
    model = learning.from_torch(module, loss=t.nn.MSELoss(), input_spec=data.element_type)
    process = learning.build_fed_avg(model, t.sgd, client_results=True)

    def losses(workers):
        with covey.runtime.local(workers=workers):
            found = process.next(process.initialize(), [data] * 4).metrics["clients"]
        return [each["metrics"]["loss"] for each in found]

    assert losses(1) == losses(3)
    assert len(set(losses(1))) == 4


def test_what_would_silently_go_wrong_is_refused(t):
    module, spec = t.mlp(out=1), "<x=float32[?,5],y=float32[?,1]>"
    model = learning.from_torch(module, loss=t.nn.MSELoss(), input_spec=spec)
    plateau = t.optim.lr_scheduler.ReduceLROnPlateau
    for optimizer, message in [
        (lambda p: t.sgd(module.parameters()), "original module"),
        (lambda p: t.sgd([*p[:1], module[0].bias]), "original module"),
        (lambda p: scheduled(t, p)[0], "nothing steps"),
        (lambda p: plateau(t.sgd(p)), "needs a history"),
        (lambda p: scheduled(t, p, interval="round"), "interval"),
    ]:
        with pytest.raises(ValueError, match=message):
            learning.build_fed_avg(model, optimizer)
    for options, message in [
        ({"loss": lambda o, y: t.F.mse_loss(o, y) + module[0].weight.sum()}, "named `module`"),
        ({"input_spec": "<x=float32[?,5],y=float32[?]>"}, "Squeeze the output"),
        ({"input_spec": spec[:-1] + ",sample_weight=float32[?]>"}, 'reduction="none"'),
        ({"loss": None}, "Pass `loss`"),
    ]:
        with pytest.raises(covey.CoveyError, match=message):
            learning.from_torch(module, **{"loss": t.nn.MSELoss(), "input_spec": spec} | options)
    assert module[0].weight.grad is None


def clients_losses(model, t, count=4, workers=1, columns=None):
    process = learning.build_fed_avg(model, t.sgd, client_results=True)
    cohort = [client(columns or {"x": TABLE, "y": CLASSES})] * count
    with covey.runtime.local(workers=workers):
        clients = process.next(process.initialize(), cohort).metrics["clients"]
    return [each["metrics"]["loss"] for each in clients]


def stateful(t, kind):
    """A module and a loss, of which one depends on the number of its calls."""

    class Counter:
        calls = 0

        def __call__(self, output, label):
            self.calls += 1
            return t.F.cross_entropy(output / self.calls, label)

    class Normalised:
        def __init__(self, first):
            self.scale = first

        def __call__(self, output, label):
            self.scale = self.scale * 2
            return t.F.cross_entropy(output / self.scale, label)

    class Decaying(t.nn.CrossEntropyLoss):
        def forward(self, output, label):
            self.scale.mul_(0.5)
            return super().forward(output * self.scale, label)

    def forward(module, x):
        module._calls = getattr(module, "_calls", 0) + 1
        module.seen["sizes"].append(1)
        module.total += 1
        return module.head(x) * module._calls * len(module.seen["sizes"]) / module.total**3

    if kind == "module":
        parts = {"head": t.mlp(), "seen": {"sizes": []}, "total": t.torch.zeros(())}
        return t.Net(forward, **parts), t.F.cross_entropy
    if kind == "array":

        def counting(module, x):
            np.add(module.calls, 1, out=module.calls)
            return module.head(x) * float(module.calls[0])

        return t.Net(counting, head=t.mlp(), calls=np.zeros(1)), t.F.cross_entropy
    if kind == "key":

        def rekeying(module, x):
            calls, _ = module.last.popitem()
            module.last[calls + 1] = True
            return module.head(x) * calls

        return t.Net(rekeying, head=t.mlp(), last={1: True}), t.F.cross_entropy
    if kind in ("tensor", "scalar"):
        return t.mlp(), Normalised(t.torch.ones(()) if kind == "tensor" else np.float64(1))
    if kind == "object":
        return t.mlp(), Counter()
    return t.mlp(), changed(
        Decaying(), lambda loss: loss.register_buffer("scale", t.torch.ones(()))
    )


@pytest.mark.parametrize("kind", ["module", "array", "key", "object", "tensor", "scalar", "buffer"])
def test_python_state_starts_anew_for_each_client(t, kind):
    (module, loss), columns = stateful(t, kind), {"x": TABLE, "y": CLASSES}
    losses = clients_losses(adapted(module, columns, "auto", loss=loss), t)
    reported, expected = check(t, module, loss, columns)
    same([reported, *losses], [expected] * 5)


def test_state_that_all_clients_would_share_is_refused_and_a_log_is_not(t):
    calls, columns = [], {"x": TABLE, "y": CLASSES}

    def warming(output, label):
        calls.append(1)
        return t.F.cross_entropy(output, label) * len(calls)

    def logging(output, label):
        calls.append(1)
        return t.F.cross_entropy(output, label)

    with pytest.raises(covey.InputError, match="state that all clients would share"):
        adapted(t.mlp(), columns, loss=warming)
    process = learning.build_fed_avg(adapted(t.mlp(), columns, "auto", loss=logging), t.sgd)
    calls.clear()
    process.next(process.initialize(), [client(columns)])
    assert len(calls) == 3


@pytest.mark.parametrize("source", ["numpy", "python", "held"])
def test_draws_outside_pytorch_follow_the_seed(t, source):
    draw = {"numpy": np.random, "python": random, "held": np.random.default_rng()}[source]
    module = t.Net(lambda m, x: m.head(x * draw.uniform(0, 2)), head=t.mlp())
    model = adapted(module, {"x": TABLE, "y": CLASSES}, "auto", loss=t.F.cross_entropy)
    losses = clients_losses(model, t)
    assert losses == clients_losses(model, t, workers=3) and len(set(losses)) == 4


@pytest.mark.parametrize(("trains", "different"), [(True, 2), (False, 1)])
def test_a_block_that_arrives_in_evaluation_mode_trains_unless_it_is_frozen(t, trains, different):
    block = t.nn.Sequential(t.nn.Linear(8, 8), t.nn.Dropout(0.5)).eval().requires_grad_(trains)
    model = adapted(t.mlp(block), {"x": TABLE, "y": CLASSES}, loss=t.F.cross_entropy)
    assert len(set(clients_losses(model, t, 2))) == different


BAD_DATA = {
    "label": (lambda t: (t.mlp(), t.F.cross_entropy), TABLE, CLASSES + 1),
    "token": (lambda t: (tied(t), t.F.cross_entropy), TOKENS + 1, CLASSES),
    "one-hot": (
        lambda t: (t.mlp(), lambda out, label: t.F.mse_loss(out, t.F.one_hot(label, 3).float())),
        TABLE,
        CLASSES + 1,
    ),
    "probability": (
        lambda t: (t.mlp(out=1), lambda out, label: t.F.binary_cross_entropy(out.sigmoid(), label)),
        TABLE,
        NUMBERS,
    ),
    "one row": (lambda t: (t.mlp(t.nn.BatchNorm1d(8)), t.F.cross_entropy), TABLE[:9], CLASSES[:9]),
}


@pytest.mark.parametrize("name", BAD_DATA)
def test_compiled_code_raises_pytorchs_error_about_data(t, name):
    build, x, y = BAD_DATA[name]
    (module, loss), columns = build(t), {"x": x, "y": y}
    model = adapted(module, columns, "compiled", loss=loss)
    with pytest.raises((IndexError, RuntimeError, ValueError)) as theirs:
        for batch in tensors(t, batches(columns)):
            loss(module(batch["x"]), batch["y"])
    with pytest.raises(theirs.type, match=re.escape(str(theirs.value)) + r"\s+in client 0"):
        one_round(model, t.sgd, columns)
    if name == "label":
        with pytest.raises(theirs.type):
            evaluated(model, client(columns))


def scheduler(name, interval="step", kind="SGD", **settings):
    def build(t, parameters):
        made = getattr(t.optim, kind)(parameters, lr=0.05)
        stepped = getattr(t.optim.lr_scheduler, name)(made, **settings)
        recipe = {"optimizer": made, "scheduler": stepped}
        return recipe if interval == "step" else recipe | {"interval": interval}

    return build


COMPILED_OPTIMIZERS = {
    "by epoch": scheduler("StepLR", "epoch", step_size=1, gamma=0.3),
    "cycle": scheduler("OneCycleLR", max_lr=0.3, total_steps=6),
    "cycle of adam": scheduler("OneCycleLR", kind="Adam", max_lr=0.1, total_steps=8),
    "adagrad's group": lambda t, p: t.optim.Adagrad(
        [{"params": list(p), "initial_accumulator_value": 5.0}], 0.1
    ),
}


@pytest.mark.parametrize("name", COMPILED_OPTIMIZERS)
def test_compiled_optimizers(t, name):
    def optimizer(parameters):
        return COMPILED_OPTIMIZERS[name](t, parameters)

    columns = {"x": TABLE, "y": CLASSES}
    same(*check(t, t.mlp(), t.F.cross_entropy, columns, optimizer, 2, "compiled"))


def test_a_round_that_compiled_code_cannot_follow_runs_in_pytorch(t):
    def optimizer(parameters, number):
        made = t.optim.SGD(parameters, 0.1, momentum=0.9 if number == 3 else 0)
        return made, t.optim.lr_scheduler.ExponentialLR(made, 0.9 ** (1 + number))

    def weights(engine):
        model = adapted(module, columns, engine, loss=t.F.cross_entropy)
        process = learning.build_fed_avg(model, optimizer)
        state = process.initialize()
        for _ in range(5):
            state, _ = process.next(state, [client(columns)])
        return process.get_model_weights(state)

    module, columns = t.mlp(), {"x": TABLE, "y": CLASSES}
    jax.tree.map(same, weights("compiled"), weights("native"))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_with_a_padding_mask_evaluates_as_in_pytorch(t):
    layer = t.nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    module = t.Net(
        lambda m, x: m.encode(m.table(x), src_key_padding_mask=x == 0).mean(1),
        table=t.nn.Embedding(9, 4),
        encode=t.nn.TransformerEncoder(layer, 1),
    )
    columns = {"x": TOKENS, "y": CLASSES}
    model, given = adapted(module, columns, "auto", loss=t.F.cross_entropy), tensors(t, columns)
    with t.torch.no_grad():
        expected = t.F.cross_entropy(module.eval()(given["x"]), given["y"])
    same(evaluated(model, client(columns))["loss"], expected)


def test_a_layers_setting_that_is_edited_between_rounds_is_named(t):
    module, columns = t.mlp(t.nn.Dropout(0.1)), {"x": TABLE, "y": CLASSES}
    loss, module.scales = t.nn.CrossEntropyLoss(), [1.0, 2.0]
    process = learning.build_fed_avg(adapted(module, columns, loss=loss), t.sgd)
    state, _ = process.next(process.initialize(), [client(columns)])
    for name, edit in {
        "module.1.p": lambda: setattr(module.eval()[1], "p", 0.5),
        "module.scales[0], module.scales[1]": module.scales.reverse,
        "module.0.bias.requires_grad": lambda: module[0].bias.requires_grad_(False),
        "loss.label_smoothing": lambda: setattr(loss, "label_smoothing", 0.1),
    }.items():
        edit()
        with pytest.warns(UserWarning, match=f"^{re.escape(name)} changed"):
            process.next(state, [client(columns)])
