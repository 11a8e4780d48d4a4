import contextlib
import random

import numpy as np
import pytest

import covey
from covey.core.representation import codec, structs
from covey.core.types import DTYPES, STRING


def drawn(rng, depth=0):
    """A type, and a value of it."""
    if depth < 2 and rng.random() < 0.4:
        parts = [drawn(rng, depth + 1) for _ in range(rng.randrange(4))]
        return covey.StructType([t for t, _ in parts]), tuple(value for _, value in parts)
    dtype = rng.choice(list(DTYPES.values()))
    shape = [rng.choice([0, 1, 3, 40]) for _ in range(rng.randrange(3))]
    declared = None if rng.random() < 0.1 else [rng.choice([size, None]) for size in shape]
    count = int(np.prod(shape))
    if dtype == STRING:
        texts = [rng.choice(["", "é\n\0", b"\xff", "\ud800"]) for _ in range(count)]
        value = np.array(texts, object).reshape(shape)[()]
    else:
        raw = np.frombuffer(rng.randbytes(count * dtype.itemsize), np.uint8)
        value = (raw & 1 if dtype.kind == "b" else raw).view(dtype).reshape(shape[::-1]).T
    return covey.TensorType(dtype, declared), value


def plain(value):
    arrays = [np.asarray(x, object if isinstance(x, str | bytes) else None) for x in value]
    return [(x.shape, x.dtype, x.tolist() if x.dtype == object else x.tobytes()) for x in arrays]


def test_a_value_comes_back_to_the_bit():
    for seed in range(300):
        type_, value = drawn(random.Random(seed))
        encoded = b"".join(codec.encode(value, type_))
        assert len(encoded) <= (codec.most_bytes(type_) or len(encoded))
        assert plain(structs.flatten(codec.decode(encoded, type_))) == plain(structs.flatten(value))


def test_damaged_bytes_are_refused_or_give_a_value_of_the_type():
    accepted = 0
    for seed in range(1500):
        type_, value = drawn(rng := random.Random(seed))
        encoded = bytearray(b"".join(codec.encode(value, type_)))
        for wrong in filter(encoded.__ne__, (encoded[:-1], encoded + b"\0")):
            with pytest.raises(covey.InputError):
                codec.decode(wrong, type_)
        for _ in range(min(3, len(encoded))):
            encoded[rng.randrange(min(len(encoded), 40))] = rng.choice([0, 1, 2, 127, 255])
        with contextlib.suppress(covey.InputError):
            leaves = structs.flatten(codec.decode(encoded, type_))
            assert all(t.fits(np.shape(x)) for t, x in zip(type_.tensors, leaves, strict=True))
            accepted += 1
    assert 100 < accepted < 1400


@pytest.mark.parametrize("sizes", [[2, 2**40, 2**40], [2, 0, 2**62], [2**60], [2, 2**23, 1]])
@pytest.mark.parametrize("type_", ["float32[?,?]", "str[?,?]"])
def test_a_vast_shape_allocates_nothing(sizes, type_):
    with pytest.raises(covey.InputError):
        codec.decode(np.array(sizes, "<u8").tobytes(), covey.to_type(type_))
