"""A VariableModel is evaluated with the weights that it is given, or refused."""

import jax.numpy as jnp
import numpy as np
import pytest

from covey import learning
from covey.learning import BatchOutput, ModelWeights, build_federated_evaluation

DATA = [[{"x": [1.0, 2.0], "y": [2.0, 4.0]}], []]
TWO = ModelWeights([np.float32(2)], [])
SHARED = np.zeros((), np.float32)


class Variable:
    value = np.float32(0)

    def assign(self, value):
        self.value = value

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.value)


class Base(learning.VariableModel):
    input_spec = "<x=float32[?],y=float32[?]>"

    def __init__(self):
        self.w, self.total = np.zeros((), np.float32), 0

    def slope(self):
        return np.asarray(self.w)

    def forward_pass(self, batch, training=True):
        output = batch["x"] * self.slope()
        self.total += sum(float(x) / 4 for x in batch["x"] if x > 1)
        return BatchOutput(np.mean((output - batch["y"]) ** 2), output)

    def report_local_unfinalized_metrics(self):
        return {"total": self.total}

    def metric_finalizers(self):
        return {"total": lambda total: total}


class Listed(Base):
    trainable_variables = property(lambda self: [self.w])


class ReadOnly(Base):
    weights = property(lambda self: ModelWeights([self.w], []))


class Copied(Base):
    weights = property(lambda self: ModelWeights([self.w.copy()], []))


def holding(make, by_name=True):
    class Holder(Base):
        def __init__(self):
            super().__init__()
            self.weights = ModelWeights([make()], [])
            if by_name:
                self.w = self.weights.trainable[0]
            else:
                self.slope = lambda: self.weights.trainable[0]

    return Holder


FIXED = [lambda: 0.0, lambda: np.float32(0), lambda: jnp.zeros(()), lambda: SHARED]


@pytest.mark.parametrize(
    "model",
    [Listed, ReadOnly, holding(SHARED.copy), holding(Variable)]
    + [holding(make, by_name=False) for make in FIXED],
)
def test_the_given_weights_are_used_and_a_total_may_turn_float(model):
    result = build_federated_evaluation(model)(TWO, DATA)["eval"]
    assert result == {"loss": 0, "num_examples": 2, "total": 0.5}
    assert SHARED == 0


@pytest.mark.parametrize("model", [Copied, *map(holding, FIXED)])
def test_weights_that_would_not_be_seen_are_refused(model):
    with pytest.raises(TypeError, match=r"weights\.trainable\.0 .* NumPy array"):
        build_federated_evaluation(model)(TWO, DATA)


def test_a_model_may_have_no_loss():
    class Lossless(Listed):
        def forward_pass(self, batch, training=True):
            return BatchOutput(None, batch["x"])

    assert build_federated_evaluation(Lossless)(TWO, DATA)["eval"] == {
        "num_examples": 2,
        "total": 0,
    }


def test_an_error_in_the_trial_names_the_made_up_batch():
    class Picky(Listed):
        def forward_pass(self, batch, training=True):
            return BatchOutput(1 / float(batch["x"].std()), batch["x"])

    with pytest.raises(ZeroDivisionError, match="made-up batch"):
        build_federated_evaluation(Picky)
