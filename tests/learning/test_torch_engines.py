"""The compiled engine's operators and optimisers against PyTorch's, and the choice of engine."""

import random
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from learning.catalogue import CLASSES, NUMBERS, TABLE, TOKENS, client, one_round, same

import covey
from covey import learning

pytestmark = pytest.mark.slow


@pytest.fixture
def torch(need):
    torch = need("torch")
    torch.manual_seed(0)
    return torch


# Each is a function of `x`, which has the shape [rows, 4, 6] and lies on some kinks, and of the
# labels `y`, which are [rows, 6] numbers below 4.
EXPRESSIONS = {
    "arithmetic": """
        x.abs() + x.sin() * x.cos() - x.exp() / (2 + x.tanh()) + (1 - x).square() + 2**x
        x.clamp(0, 1) + x.clamp_min(0) + x.clamp_max(0) + torch.maximum(x, -x) + x.floor() + x % 2
        (x**2 + 1).log() + (x**2 + 1).sqrt() + (x**2 + 1).rsqrt() + x.erf() + x.lerp(x * 2, 0.3)
        torch.div(x, 0.3, rounding_mode="trunc") + torch.add(x, x, alpha=2) + (y // 2)[:, None]
        torch.where((x > 0) & ~(x > 1), x, 2.0) + x.masked_fill(x <= 0, 3) + (x == 0).float()
        (x * 2).add_(1).relu_() + x.detach() * x + (y * 2**31 % 7)[:, None] + (y / 3)[:, None]
        torch.einsum("bij,bkj->bik", x, x) + x @ x.transpose(1, 2) + torch.ones(4, 4).tril()
    """,
    "reductions and shapes": """
        x.sum(1) + x.mean((0, 1)) + x.amax(1) + x.max(1).values + x.min(1)[1] + x.argmax(1)
        x.var(1) + x.std(1, unbiased=False) + x.var(1, correction=2) + x.logsumexp(1) + x.var()
        (x * 0).norm(dim=1) + x.norm(1, 1) + F.normalize(x, dim=1).cumsum(2)[:, -1] + x.max()
        torch.cat([x, x[:, 1:3].flip(1)], 1).chunk(4, 1)[1].flatten(1)[:, ::5].repeat(1, 2)
        torch.stack(x.unbind(2), 1).permute(0, 2, 1).unflatten(2, (2, 3)).narrow(3, 1, 2)
        x[:, None, 0].expand(-1, 3, -1).squeeze().split([1, 2], 1)[1] + x[:, :2].topk(1)[0]
        x.gather(1, y[:, None]) + x[torch.arange(x.shape[0]), y[:, 0]][:, None]
        x.roll(1, 1) + torch.eye(4, 6) + torch.where(x > 0, x, torch.nan).nan_to_num(2)
        x.diff(prepend=x[..., :1] * 2) + x.diff(2, 1, append=x[:, :2])
        x.index_select(1, torch.tensor([3, 0])) + F.one_hot(y, 4).sum(-1)[:, None]
        F.pad(x, (1, -2, 0, 1), value=2)[:, :4] + F.pad(x, (2, 1), "reflect")[..., :5]
    """,
    "layers": """
        F.relu(x) + F.leaky_relu(x) + F.elu(x) + F.relu6(x) + F.hardtanh(x) + F.prelu(x, x[0, :, 0])
        F.gelu(x) + F.gelu(x, approximate="tanh") + F.silu(x) + F.mish(x) + F.softplus(x, 2)
        F.hardswish(x) + F.hardsigmoid(x) + F.logsigmoid(x) + x.softmax(1) + x.log_softmax(2)
        F.layer_norm(x, (6,)) + F.rms_norm(x, (4, 6)) + F.group_norm(x, 2) + F.glu(x).sum()
        F.batch_norm(x, None, None, training=True) + F.dropout(x, 0.5, False)
        F.group_norm(x.view(-1, 4, 2, 3), 2, x[0, :, 0], x[0, :, 1])
        F.group_norm(x[:, 0], 2)
        F.adaptive_avg_pool2d(x, (3, 2)).sum() + F.adaptive_avg_pool2d(x.view(-1, 2, 3, 4), (2, 3))
        F.conv1d(x, x[0].view(4, 2, 3), x[0, :, 0], 2, 2, 2, groups=2)
        F.conv2d(x[:, None], x[0].view(4, 1, 2, 3), padding="same")
        F.max_pool1d(x, 3, 2, 1) + F.avg_pool1d(x, 2) + F.adaptive_avg_pool1d(x, 4)[..., :3]
        F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.3)
        F.scaled_dot_product_attention(x, x, x, y[:, :4, None] > y[:, None, :4])
    """,
    "resampling": """
        F.conv_transpose1d(x, x[0].view(4, 2, 3), x[0, :, 0], 2, 1, 1, 2, 2)
        F.conv_transpose2d(x.view(-1, 2, 3, 4), x[0].view(2, 3, 2, 2), x[0, 0, :3], 2)
        F.conv_transpose2d(x.view(-1, 2, 3, 4), x[0].view(2, 2, 3, 2), None, (2, 1), (1, 0))
        F.interpolate(x[:, None], None, 2) + F.interpolate(x[:, None], (8, 12), mode="bilinear")
        F.interpolate(x, scale_factor=1.7) + F.interpolate(x, 10, mode="nearest-exact")
        F.interpolate(x, 4, None, "linear", True) + F.interpolate(x, None, 0.7, "linear")
        F.instance_norm(x, weight=x[0, :, 0]) + F.pixel_shuffle(x.view(-1, 4, 2, 3), 2)[:, 0]
    """,
    "losses": """
        F.cross_entropy(x, y, torch.arange(4.0), ignore_index=2, label_smoothing=0.2)
        F.cross_entropy(x, x.softmax(1), torch.arange(4.0), label_smoothing=0.1)
        F.nll_loss(x, y, reduction="none") + F.nll_loss(x[..., 0], y[:, 0], reduction="sum")
        F.binary_cross_entropy_with_logits(x[:, 0], y / 3, pos_weight=torch.arange(6.0))
        F.binary_cross_entropy(x[:, 0].sigmoid(), y / 3, torch.arange(6.0))
        F.mse_loss(x[:, 0], y / 2) + F.l1_loss(x[:, 0], y / 2) + F.huber_loss(x[:, 0], y / 2)
        F.smooth_l1_loss(x[:, 0], y / 2, beta=0.5) + F.kl_div(x[:, 0], y / 2, reduction="sum")
    """,
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("group", EXPRESSIONS)
def test_operators_have_pytorchs_values_and_slopes(torch, group):
    from covey.learning.models.pytorch.compiled import graph, layers

    lines = [line.strip() for line in EXPRESSIONS[group].strip().splitlines()]
    names = {"torch": torch, "F": torch.nn.functional}
    function = eval(f"lambda x, y: [{', '.join(lines)}]", names)
    x, y = torch.randn(3, 4, 6), torch.randint(4, (3, 6))
    x[:, 0, :2], x[:, 1, 2] = torch.tensor([0.0, 1.0]), 0
    read = graph.read(torch.nn.Identity(), function, [x, y], ())

    def in_jax(x):
        return read.run({}, [x, y.numpy()], layers.Draws(None))[0]

    def slopes(x):
        return [
            jax.grad(lambda x, i=i: jax.numpy.sin(in_jax(x)[i]).sum())(x) for i in range(len(lines))
        ]

    with jax.enable_x64(read.wide):
        found = jax.jit(lambda x: (in_jax(x), slopes(x)))(x.numpy())
    for line, want, got, slope in zip(lines, function(x.requires_grad_(), y), *found, strict=True):
        np.testing.assert_allclose(got, want.detach(), 1e-4, 1e-4, err_msg=line)
        [wanted] = torch.autograd.grad(want.sin().sum(), x)
        np.testing.assert_allclose(slope, wanted, 1e-3, 1e-3, err_msg=line)


OPTIMIZERS = [
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.8, 0.5)}),
    ("Adam", {}),
    ("AdamW", {"weight_decay": 0.5}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3}),
]


@pytest.mark.parametrize(("kind", "settings"), OPTIMIZERS)
def test_optimizers_take_pytorchs_steps(torch, kind, settings):
    from covey.learning.models.pytorch.compiled.schedules import Schedule
    from covey.learning.models.pytorch.compiled.update_rules import as_optax
    from covey.learning.models.pytorch.replicas import Replica

    def build(parameters):
        weight, bias = parameters
        groups = [{"params": [weight]}, {"params": [bias], "lr": 0.3}]
        return {"optimizer": getattr(torch.optim, kind)(groups, 0.1, **settings), "clip_norm": 2.0}

    module = torch.nn.Linear(3, 2)
    weights = {name: p.detach().numpy().copy() for name, p in module.named_parameters()}
    schedule = Schedule(build, Replica(module))
    ours, theirs = as_optax(schedule, schedule.table(0)), build(module.parameters())["optimizer"]
    state, update = ours.init(weights), jax.jit(ours.update)
    for _ in range(5):
        for parameter in module.parameters():
            parameter.grad = torch.randn_like(parameter)
        gradient = {name: p.grad.numpy().copy() for name, p in module.named_parameters()}
        change, state = update(gradient, state, weights)
        weights = jax.tree.map(np.add, weights, change)
        torch.nn.utils.clip_grad_norm_(module.parameters(), 2.0)
        theirs.step()
    for name, parameter in module.named_parameters():
        same(weights[name], parameter.detach())


def network(torch, forward, **parts):
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in ({"head": torch.nn.Linear(5, 1)} | parts).items():
        setattr(module, name, part)
    return module


def regression(torch, module, engine="auto"):
    spec = "<x=float32[?,5],y=float32[?,1]>"
    return learning.from_torch(module, loss=torch.nn.MSELoss(), input_spec=spec, engine=engine)


def engine_of(model, optimizer):
    text = covey.explain(learning.build_fed_avg(model, optimizer).round)
    return next(line for line in text.splitlines() if "engine" in line)


def test_the_engines_agree_on_tied_and_unused_weights_a_changing_rate_and_metrics(torch):
    nn = torch.nn
    parts = {"table": nn.Embedding(9, 4, padding_idx=0), "out": nn.Linear(4, 9)}
    module = network(torch, lambda m, x: m.out(m.table(x).mean(1)), **parts)
    module.out.weight = module.table.weight
    data = client({"x": TOKENS, "y": CLASSES})
    metrics = {"top": lambda out, label: out.argmax(1) == label, "auc": learning.metrics.auc()}
    options = {"loss": nn.CrossEntropyLoss(), "input_spec": data.element_type, "metrics": metrics}

    def optimizer(parameters, round_number):
        return torch.optim.AdamW(parameters, 0.1 * 0.5**round_number, weight_decay=0.5)

    def trained(engine, expected):
        process = learning.build_fed_avg(
            learning.from_torch(module, engine=engine, **options), optimizer
        )
        assert f"is {expected}" in covey.explain(process.round)
        state = process.initialize()
        for _ in range(2):
            state, found = process.next(state, [data, data.take(1)])
        return process.get_model_weights(state), found["train"]

    jax.tree.map(same, trained("auto", "compiled"), trained("native", "native"))


def test_a_rate_that_follows_the_round_has_the_same_form_in_every_process(torch):
    from covey.learning.models.pytorch import replicas
    from covey.learning.models.pytorch.compiled import schedules

    replica = replicas.Replica(torch.nn.Linear(1, 1))
    [(settings, _)] = schedules.Schedule(torch.optim.Adam, replica).form.groups
    assert list(settings) == sorted(settings)  # a resumed run compares it, in this order


def test_compiled_dropout_is_fresh_and_has_its_rate(torch):
    module = network(
        torch,
        lambda m, x: m.head(x) * 0 + m.drop(x.new_ones(x.shape[0], 999)).mean(1, True),
        drop=torch.nn.Dropout(0.2),
    )
    process = learning.build_fed_avg(
        regression(torch, module, "compiled"), torch.optim.SGD, client_results=True
    )
    data = client({"x": np.tile(TABLE, (20, 1)), "y": np.ones((200, 1), np.float32)})
    losses = [
        own["metrics"]["loss"]
        for own in process.next(process.initialize(), [data] * 3).metrics["clients"]
    ]
    assert len(set(losses)) == 3
    assert np.mean(losses) == pytest.approx(0.2 / 0.8 / 999, rel=0.2)  # the variance of the mean


def test_a_label_that_is_no_class_does_not_pass(torch):
    columns = {"x": TABLE, "y": CLASSES - 1}
    spec, module = client(columns).element_type, torch.nn.Linear(5, 3)
    model = learning.from_torch(module, loss=torch.nn.CrossEntropyLoss(), input_spec=spec)
    process = learning.build_fed_avg(model, torch.optim.SGD)
    with pytest.raises(IndexError, match="Target -1 is out of bounds"):
        process.next(process.initialize(), [client(columns)])


def test_the_check_for_a_gpu_passes_on_the_cpu(torch):
    script = Path(__file__).parents[2] / "benchmarks/gpu.py"
    options = [
        "arithmetic",
        "mlp",
        "--device",
        "cpu",
        "--clients",
        "6",
        "--lanes",
        "4",
        "--rounds",
        "2",
    ]
    printed = subprocess.check_output([sys.executable, script, *options], text=True)
    rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| mlp")]
    assert [row[1] for row in rows] == ["loop", "auto", "native"] and "| none |" in printed
    assert all(float(row[2]) < 1e-3 for row in rows)


def counting(module, x):
    module.calls += 1
    return module.head(x)


def through_a_view(module, x):
    x = x * 2
    x[:, 0] += 1
    return module.head(x)


def replacing(module, x):
    module.norm.running_mean = module.norm.running_mean + x.mean().detach()
    return module.head(x)


OBSTACLES = {
    "aten.cummax": lambda m, x: m.head(x.cummax(1)[0]),
    "torch.export cannot read": lambda m, x: m.head(x) if x.sum() > 0 else -m.head(x),
    "every size of batch": lambda m, x: m.head(x) * (2 if x.shape[0] > 7 else 1),
    "trial batch of 1": lambda m, x: m.head(x) * (2 if x.shape[0] == 1 else 1),
    "outside PyTorch": lambda m, x: m.head(x) * (random.random() < 0.99),
    "changes attributes": counting,
    "a view": through_a_view,
    "running_mean": replacing,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_compiled_is_named_and_runs_natively(torch, reason):
    module = network(torch, OBSTACLES[reason], calls=0, norm=torch.nn.BatchNorm1d(1))
    with pytest.raises(covey.InputError, match=reason):
        regression(torch, module, "compiled")
    assert reason in engine_of(regression(torch, module), torch.optim.SGD).partition("native")[2]


def test_the_choice_follows_the_module_and_the_optimiser(torch):
    nn, plain = torch.nn, regression(torch, torch.nn.Linear(5, 1))
    assert "no JAX form of the optimiser LBFGS" in engine_of(plain, torch.optim.LBFGS)
    norm = regression(torch, nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 1)))
    assert "is compiled" in engine_of(norm, torch.optim.SGD)
    viewing = network(
        torch, lambda m, x: m.conv(x.view(-1, 1, 5, 1)).view(-1, 10)[:, :1], conv=nn.Conv2d(1, 2, 1)
    )
    assert "is compiled" in engine_of(regression(torch, viewing), torch.optim.SGD)
    large = network(
        torch,
        lambda m, x: m.conv(m.head(x)[..., None, None].expand(-1, 128, 32, 32)).mean((1, 2))[:, :1],
        conv=nn.Conv2d(128, 128, 3),
    )
    assert "time goes to convolutions" in engine_of(regression(torch, large), torch.optim.SGD)
    model = regression(torch, viewing, "native")
    assert np.isfinite(one_round(model, torch.optim.SGD, {"x": TABLE, "y": NUMBERS})[1])
    with pytest.raises(ValueError, match="engine"):
        regression(torch, viewing, "fast")


def test_compiled_dropouts_masks_are_independent(torch):
    from covey.learning.models.pytorch.compiled.layers import Draws

    def masks(seed):
        draws = Draws(jax.random.key(seed))
        return [np.asarray(draws.dropout(np.ones((256, 256)), 0.3, True)) > 0 for _ in range(2)]

    first, second, other = *masks(0), masks(1)[0]
    neighbours = np.roll(first, 1, 0), np.roll(first, 1, 1), first.T
    correlations = np.corrcoef([each.ravel() for each in (first, second, other, *neighbours)])[
        0, 1:
    ]
    assert abs(correlations).max() < 4 / 256  # four standard errors
    assert first.mean() == pytest.approx(0.7, abs=4 * (0.21**0.5) / 256)
    assert first.sum(0).var() == pytest.approx(256 * 0.21, rel=0.35)
