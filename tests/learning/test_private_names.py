"""A private name of PyTorch's or Keras's that is gone costs a feature, and nothing else."""

import re
from pathlib import Path

import numpy as np
import pytest
from learning.catalogue import NUMBERS, TABLE, client, evaluated, one_round, same

import covey
from covey import learning

COLUMNS = {"x": TABLE, "y": NUMBERS}
SPEC = client(COLUMNS).element_type


def test_only_one_file_for_each_library_uses_its_private_names():
    foreign = re.compile(r"(?<!self)(?<!twin)(?<!super\(\))\._(?!_|replace|asdict)[a-z]|import _")
    folder = Path(learning.__file__).parent / "models"
    files = [*folder.glob("pytorch/**/*.py"), *folder.glob("keras/*.py")]
    assert {path.name for path in files if foreign.search(path.read_text())} == {"private.py"}


@pytest.mark.slow
def test_without_pytorchs_dispatch_modes_a_module_trains_natively_to_the_same_weights(
    need, monkeypatch
):
    torch, private = need("torch"), need("covey.learning.models.pytorch.private")
    module = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(5, 1))
    options = {"loss": torch.nn.MSELoss(), "input_spec": SPEC}
    native = learning.from_torch(module, engine="native", **options)
    expected, _ = one_round(native, torch.optim.SGD, COLUMNS)
    monkeypatch.delattr("torch.utils._python_dispatch._push_mode")
    assert private._dispatch_module() is None
    monkeypatch.setattr(private, "CAN_INTERCEPT", False)
    model = learning.from_torch(module, **options)
    assert "is native" in covey.explain(learning.build_fed_avg(model, torch.optim.SGD).round)
    weights, _ = one_round(model, torch.optim.SGD, COLUMNS)
    np.testing.assert_array_equal(weights.trainable["1.weight"], expected.trainable["1.weight"])


@pytest.mark.slow
def test_keras_loss_weights_are_found_without_their_private_name(need):
    keras = need("keras")
    net = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)])
    net.compile(loss="mse", loss_weights=[3.0])
    expected = net.evaluate(TABLE, NUMBERS, verbose=0)
    del net._compile_loss._user_loss_weights
    same(evaluated(learning.from_keras(net, input_spec=SPEC), client(COLUMNS))["loss"], expected)
