"""The workload's "mlp" and "cnn" in Flax, Keras and PyTorch, at given initial weights.

`weights` are `[w0, b0, w1, b1, ...]`, with dense kernels as `x @ w` and convolutions in HWIO.
The Keras model needs KERAS_BACKEND=jax. The PyTorch model trains with a client optimiser such as
`lambda parameters: torch.optim.SGD(parameters, lr=0.05)`.
"""

import jax
import optax

import covey

SPEC = "<x=float32[?,784],y=int32[?]>"
METRICS = {"accuracy": lambda logits, label: logits.argmax(-1) == label}
CONVOLUTIONS = {"softmax": 0, "mlp": 0, "cnn": 2}


def flax_model(name, weights):
    from flax import nnx

    layers = []
    for kernel, bias in zip(weights[::2], weights[1::2], strict=True):
        if kernel.ndim == 4:
            layer = nnx.Conv(*kernel.shape[2:], (3, 3), padding="VALID", rngs=nnx.Rngs(0))
        else:
            layer = nnx.Linear(*kernel.shape, rngs=nnx.Rngs(0))
        layer.kernel[...], layer.bias[...] = kernel, bias
        layers += [layer, jax.nn.relu]
    if CONVOLUTIONS[name]:
        layers.insert(4, lambda x: nnx.max_pool(x, (2, 2), (2, 2)).reshape(x.shape[0], -1))
        layers.insert(0, lambda x: x.reshape(-1, 28, 28, 1))
    loss = optax.softmax_cross_entropy_with_integer_labels
    module = nnx.Sequential(*layers[:-1])
    return covey.learning.from_flax(module, loss=loss, metrics=METRICS, input_spec=SPEC)


def keras_model(name, weights):
    import keras
    from keras import layers

    widths, split = [len(bias) for bias in weights[1::2]], CONVOLUTIONS[name]
    stack = [layers.Conv2D(width, 3, activation="relu") for width in widths[:split]]
    if stack:
        stack = [layers.Reshape((28, 28, 1)), *stack, layers.MaxPool2D(), layers.Flatten()]
    stack += [layers.Dense(width, activation="relu") for width in widths[split:-1]]
    model = keras.Sequential([keras.Input((784,)), *stack, layers.Dense(widths[-1])])
    model.set_weights(weights)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return covey.learning.from_keras(model, loss=loss, metrics=METRICS, input_spec=SPEC)


def torch_model(name, weights):
    import torch
    from torch import nn

    class Permute(nn.Module):
        def __init__(self, *axes):
            super().__init__()
            self.axes = axes

        def forward(self, x):
            return x.permute(self.axes)

    layers = []
    for kernel, bias in zip(weights[::2], weights[1::2], strict=True):
        if kernel.ndim == 4:
            layer, kernel = nn.Conv2d(*kernel.shape[2:], 3), kernel.transpose(3, 2, 0, 1)
        else:
            layer, kernel = nn.Linear(*kernel.shape), kernel.T
        layer.load_state_dict({"weight": torch.tensor(kernel), "bias": torch.tensor(bias)})
        layers += [layer, nn.ReLU()]
    if CONVOLUTIONS[name]:
        layers[4:4] = [nn.MaxPool2d(2), Permute(0, 2, 3, 1), nn.Flatten()]
        layers[:0] = [nn.Unflatten(1, (28, 28, 1)), Permute(0, 3, 1, 2)]
    module = nn.Sequential(*layers[:-1]).to(memory_format=torch.channels_last)
    loss = nn.CrossEntropyLoss(reduction="none")
    return covey.learning.from_torch(module, loss=loss, metrics=METRICS, input_spec=SPEC)
