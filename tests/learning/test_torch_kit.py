"""Algorithms with PyTorch code in their steps, against plain PyTorch."""

import copy
import runpy
from pathlib import Path

import numpy as np
import pytest
from learning.catalogue import CLASSES, TABLE, batches, client, same

import covey
from covey import learning
from covey.learning import kit

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
COLUMNS = {"a": {"x": TABLE, "y": CLASSES}, "b": {"x": TABLE * 2 + 1, "y": CLASSES[::-1].copy()}}
CLIENTS = covey.data.FromTensorSlicesClientData(COLUMNS).preprocess(lambda ds: ds.batch(4))


@pytest.fixture
def torch(need):
    torch = need("torch")
    torch.manual_seed(0)
    return torch


def adapted(torch, *middle, engine="native"):
    nn = torch.nn
    module = nn.Sequential(nn.Linear(5, 4), *middle, nn.Tanh(), nn.Linear(4, 3))
    options = {"loss": nn.CrossEntropyLoss(), "input_spec": CLIENTS.element_type, "engine": engine}
    return module, learning.from_torch(module, **options)


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["build"]


def trained(torch, start, name, epochs=1, more=lambda module, x: 0):
    module = copy.deepcopy(start)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for batch in batches(COLUMNS[name]) * epochs:
        x, y = torch.tensor(batch["x"]), torch.tensor(batch["y"]).long()
        optimizer.zero_grad()
        (torch.nn.functional.cross_entropy(module(x), y) + more(module, x)).backward()
        optimizer.step()
    return module


def averaged(modules):
    mean, states = copy.deepcopy(modules[0]), [module.state_dict() for module in modules]
    mean.load_state_dict({name: sum(s[name] for s in states) / len(states) for name in states[0]})
    return mean


def assert_same(weights, module):
    for name, value in (weights.trainable | weights.non_trainable).items():
        same(value, module.state_dict()[name])


def test_each_loop_over_the_batches_is_an_epoch_and_a_second_pass_is_not_counted(torch):
    def train(module, batches, loss):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(5):
            for batch in batches:
                loss(batch | {"x": batch["x"] + np.random.normal()})
                optimizer.zero_grad()
                loss(batch).backward()
                optimizer.step()

    def step(client):
        result = client.train_with(train)
        return result.report(steps=result.steps, letter=ord(client.id))

    module, model = adapted(torch, engine="auto")
    process = kit.build_algorithm("own", model, step)
    runs = [covey.program.train(process, CLIENTS, rounds=1) for _ in range(2)]
    assert_same(runs[0].weights, averaged([trained(torch, module, name, 5) for name in "ab"]))
    metrics = runs[0].history[0]["train"]
    assert (metrics["num_examples"], metrics["steps"], metrics["letter"]) == (100, 15, 97.5)
    assert runs[0].history == runs[1].history


@pytest.mark.filterwarnings("ignore")
def test_lightnings_trainer_takes_all_its_epochs(torch, need):
    lightning = need("lightning")

    def train(module, batches, loss):
        class Wrapper(lightning.LightningModule):
            def training_step(self, batch):
                return loss(batch)

            def configure_optimizers(self):
                return torch.optim.SGD(module.parameters(), 0.1)

        off = "logger enable_checkpointing enable_progress_bar enable_model_summary"
        options = dict.fromkeys(off.split(), False)
        lightning.Trainer(max_epochs=3, accelerator="cpu", **options).fit(Wrapper(), batches)

    module, model = adapted(torch)
    process = kit.build_algorithm("lightning", model, lambda client: client.train_with(train))
    run = covey.program.train(process, CLIENTS, rounds=1)
    assert_same(run.weights, averaged([trained(torch, module, name, 3) for name in "ab"]))


def test_a_personal_model_keeps_its_own_statistics(torch):
    module, model = adapted(torch, torch.nn.BatchNorm1d(4))
    process = example("ditto")(model, lambda own: torch.optim.SGD(own, 0.1), strength=0)
    state = covey.program.train(process, CLIENTS, rounds=2).state
    for name in "ab":
        weights = process.get_model_weights(state, client_id=name)
        assert_same(weights, trained(torch, module, name, 2))


def test_moon(torch):
    server, model = adapted(torch)
    process = example("moon")(model, lambda own: torch.optim.SGD(own, 0.1), layer="1", mu=2)
    run, previous = covey.program.train(process, CLIENTS, rounds=2), dict.fromkeys("ab", server)
    for _ in range(2):
        for name, old in previous.items():

            def contrast(module, x, old=old, server=server):
                near, far = (
                    (torch.cosine_similarity(module[:2](x), other[:2](x).detach()) / 0.5).exp()
                    for other in (server, old)
                )
                return -2 * (near / (near + far)).log().mean()

            previous[name] = trained(torch, server, name, more=contrast)
        server = averaged(list(previous.values()))
    assert_same(run.weights, server)
    assert run.history[0]["train"]["contrast"] == pytest.approx(np.log(2))


def test_fed_df(torch):
    (module, model), public = adapted(torch), torch.randn(12, 5)

    def sgd(parameters):
        return torch.optim.SGD(parameters, 0.1)

    run = covey.program.train(example("fed_df")(model, sgd, sgd, public=public), CLIENTS, rounds=1)
    teachers = [trained(torch, module, name) for name in "ab"]
    target = (sum(teacher(public) for teacher in teachers) / 2).softmax(1).detach()
    optimizer = sgd((student := averaged(teachers)).parameters())
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(student(public), target).backward()
        optimizer.step()
    assert_same(run.weights, student)


def test_a_servers_step_trains_a_module_with_batch_norm(torch):
    (module, model), public = adapted(torch, torch.nn.BatchNorm1d(4)), torch.randn(6, 5)

    def shrink(module):
        module.zero_grad()
        module(public).square().mean().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()

    process = kit.build_algorithm(
        "shrinking",
        model,
        lambda client: client.train(),
        lambda server, change: server.apply(change).train_with(shrink),
        client_optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1),
    )
    run = covey.program.train(process, CLIENTS, rounds=1, cohorts=[["a"]])
    shrink(expected := trained(torch, module, "a"))
    for name, value in (run.weights.trainable | run.weights.non_trainable).items():
        same(value, expected.state_dict()[name])


def test_a_jax_step_reads_the_clients_id_and_reports_it():
    model = learning.FunctionalModel(
        initial_weights=np.zeros(5, np.float32),
        predict_on_batch=lambda weights, x, training: x @ weights,
        loss=lambda output, label: (output - label) ** 2,
        input_spec=client(COLUMNS["a"]).element_type,
    )
    process = kit.build_algorithm(
        "ids", model, lambda own: own.gradient()[1].report(is_b=own.id == "b")
    )
    assert process.next(process.initialize(), CLIENTS.datasets()).metrics["train"]["is_b"] == 0.5
