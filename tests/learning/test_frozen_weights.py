"""Frozen weights are neither copied, sent nor stored again in each round."""

import runpy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from learning.catalogue import NUMBERS, TABLE, same

import covey
from covey import learning, program

CLIENTS = covey.data.FromTensorSlicesClientData({"a": {"x": TABLE, "y": NUMBERS}}).preprocess(
    lambda ds: ds.batch(4)
)
BASE = np.random.default_rng(0).normal(size=(5, 20_000)).astype(np.float32)


def linear(base=BASE):
    return learning.FunctionalModel(
        initial_weights=learning.ModelWeights(np.zeros(1, np.float32), {"base": base}),
        predict_on_batch=lambda w, x, training: (x @ w[1]["base"])[:, :1] * w[0],
        loss=lambda output, label: (output - label)[:, 0] ** 2,
        input_spec=CLIENTS.element_type,
    )


def test_a_run_stores_them_once_and_opens_and_resumes_whole(tmp_path):
    model = linear()
    process = learning.build_fed_avg(model, optax.sgd(0.01))
    evaluate = learning.build_federated_evaluation(model)
    for computation in (process.round, evaluate):
        sent, frozen = covey.explain(computation).partition("broadcast")[2].splitlines()[:2]
        assert "20000" not in sent and "400,000 bytes" in frozen
    options = {"evaluate": evaluate, "eval_data": CLIENTS, "checkpoint_every": 1}
    options["early_stopping"] = program.EarlyStopping("eval/loss", patience=9)
    for rounds in (2, 4):
        run = program.train(process, CLIENTS, rounds=rounds, directory=tmp_path, **options)
    assert run.history == program.train(process, CLIENTS, rounds=4, **options).history
    assert run.weights.non_trainable["base"] is model.initial_weights.non_trainable["base"]
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.*")) < 1.05 * BASE.nbytes
    np.testing.assert_array_equal(program.open_run(tmp_path).weights["non_trainable"]["base"], BASE)
    (tmp_path / "frozen.safetensors").unlink()
    with pytest.raises(program.RunError, match=r"frozen\.safetensors is missing"):
        program.open_run(tmp_path)


def test_other_frozen_weights_that_are_set_are_used():
    process, other = learning.build_fed_avg(linear(), optax.sgd(0.01)), linear(2 * BASE)
    state = process.set_model_weights(process.initialize(), other.initial_weights)
    expected = learning.build_fed_avg(other, optax.sgd(0.01))
    states = (
        process.next(state, CLIENTS.datasets()).state,
        expected.next(expected.initialize(), CLIENTS.datasets()).state,
    )
    jax.tree.map(same, *map(process.get_model_weights, states))


@pytest.mark.slow
def test_a_large_base_is_read_in_place_and_never_written(need):
    torch = need("torch")

    class Net(torch.nn.Linear):
        def forward(self, x):
            if self.decays and self.training:
                self.base.data.mul_(0.5)
            return super().forward(x) + self.base[0]

    module = Net(5, 1)
    module.base = torch.nn.Parameter(torch.ones(9_000_000), requires_grad=False)
    options = {"loss": torch.nn.MSELoss(), "input_spec": CLIENTS.element_type, "engine": "native"}
    for module.decays, expected in ((True, 1 / 8), (False, 1)):
        model = learning.from_torch(module, **options)
        process = learning.build_fed_avg(model, torch.optim.SGD)
        weights = program.train(process, CLIENTS, rounds=1).weights
        assert (weights.non_trainable["base"][0], module.base[0]) == (expected, 1)
    assert np.shares_memory(weights.non_trainable["base"], module.base.numpy())
    model.assign_weights(module, weights)
    program.train(process, CLIENTS, rounds=1)
    module.base.data += 1
    with pytest.raises(covey.InputError, match="base was changed after from_torch"):
        program.train(process, CLIENTS, rounds=1)


@pytest.mark.slow
def test_peft_loads_the_adapter_and_the_base_trains_with_its_dropout(need, tmp_path):
    torch, transformers, peft = map(need, ("torch", "transformers", "peft"))
    sizes = {"vocab_size": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    train = runpy.run_path(str(Path(__file__).parents[2] / "examples/peft_lora.py"))["train"]
    run = train(base(), {"a": [1, 1, 2] * 50, "b": [1, 2] * 70}, tmp_path / "adapter")
    assert run.history[-1]["train"]["loss"] < run.history[0]["train"]["loss"]
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter", is_trainable=True)
    for name, weight in run.weights.trainable.items():
        np.testing.assert_array_equal(loaded.get_parameter(name).detach(), weight)

    tokens = np.ones((4, 16), np.int32)
    data = covey.Dataset.from_tensor_slices({"input_ids": tokens, "labels": tokens}).batch(4)
    model = learning.from_torch(loaded, input_spec=data.element_type, engine="native")
    process = learning.build_fed_avg(model, torch.optim.SGD, client_results=True)
    one, other = process.next(process.initialize(), [data, data]).metrics["clients"]
    assert one["metrics"]["loss"] != other["metrics"]["loss"]
