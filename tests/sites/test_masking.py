"""Fixed-point numbers and masks, against exact arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from scipy import stats
from sites.helpers import make_study

import covey
from covey.sites import Refusal, SiteError
from covey.sites.fixed_point import Fault, Layout, Total
from covey.sites.keys import Key
from covey.sites.masks import Masks, check_cohort

NAMES = ["a", "b", "c"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return make_study(tmp_path_factory.mktemp("masks"), NAMES)


def masks_of(study, request="r"):
    own = {n: Masks(study, Key.read(study.path.parent / f"{n}.key"), request) for n in NAMES}
    return own, {name: masks.offer for name, masks in own.items()}


def uploads_of(study, values):
    layout = Layout([covey.TensorType(x.dtype, x.shape) for x in values[0]])
    scale = sum(map(layout.magnitudes, values)).tolist()
    masks, cohort = masks_of(study)
    pairs = zip(masks.values(), values, strict=True)
    return (
        layout,
        scale,
        [np.concatenate([*layout.encode(x, scale, m.among(cohort))]) for m, x in pairs],
    )


def summed(study, values):
    layout, scale, uploads = uploads_of(study, values)
    total = Total(layout)
    for upload in uploads:
        assert len(upload) == layout.nbytes
        for start in range(0, len(upload), 4096):
            total.add(start, upload[start : start + 4096])
    assert total.is_unmasked
    return total.decode(scale)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_tensors_of_floats_are_exact_over_their_whole_range(study, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    powers = rng.integers(limits.minexp - limits.nmant, limits.maxexp - 2, 900)
    values = np.ldexp(rng.uniform(-1, 1, (3, 900)), powers - rng.integers(0, 30, (3, 900)))
    values[:, :3] = [[limits.max] * 3, [-limits.max, limits.max, 1], [1e-30, -limits.max, -1]]
    values = values.astype(dtype)
    exact = [float(sum(map(Fraction, column.tolist()))) for column in values.T]
    (found,) = summed(study, [[row] for row in values])
    assert found.dtype == dtype
    np.testing.assert_allclose(found, np.array(exact, dtype), rtol=2 * float(limits.eps), atol=0)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 2.0**-58), (np.float64, 2.0**-120)])
def test_large_tensors_need_no_scale_from_the_user(study, dtype, error, scale):
    rng = np.random.default_rng(1)
    values = (scale * rng.normal(size=(3, 70_000)) * 10 ** rng.uniform(-9, 0, 70_000)).astype(dtype)
    assert Layout([covey.TensorType(dtype, [70_000])]).scaled
    exact = np.array([math.fsum(column) for column in values.T.tolist()])
    (found,) = summed(study, [[row] for row in values])
    floor = max(error * 15 * scale, float(np.finfo(dtype).smallest_subnormal))
    np.testing.assert_allclose(found, exact, rtol=float(np.finfo(dtype).eps), atol=floor)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integers_are_exact_and_an_overflow_is_an_error(study, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high, low, high, 3], [low, 0, 0, 4], [0, 1, 0, 5]]
    (found,) = summed(study, [[np.array(row, dtype)] for row in rows])
    assert found.dtype == dtype and found.tolist() == [high + low, low + 1, high, 12]
    for row in filter(any, ([high, 1, 0], [low, low, 0])):
        with pytest.raises(OverflowError, match=dtype):
            summed(study, [[np.array(x, dtype)] for x in row])


def test_tensors_of_every_kind_share_an_upload(study):
    kinds = [(np.complex64, (2, 3)), (np.int32, ()), (np.float32, (300, 100)), (np.float32, (0, 2))]
    kinds += [
        (ml_dtypes.bfloat16, (4,)),
        (np.int64, (5,)),
        (np.float64, (2,)),
        (np.complex128, (3000,)),
    ]
    rng = np.random.default_rng(2)

    def tensor(dtype, shape):
        whole = np.asarray(rng.integers(-99, 99, shape))
        return np.asarray(whole * (1 + 2j) if np.dtype(dtype).kind == "c" else whole).astype(dtype)

    values = [[tensor(*kind) for kind in kinds] for _ in NAMES]
    for found, *own in zip(summed(study, values), *values, strict=True):
        np.testing.assert_array_equal(found, sum(x.astype(complex) for x in own), strict=False)
        assert found.shape == own[0].shape


def test_one_upload_looks_uniform_and_so_does_a_total_that_lacks_a_site(study):
    zeros = [np.zeros(40_000, np.float32), np.zeros(1000, np.float32), np.zeros(9, np.int64)]
    layout, _, uploads = uploads_of(study, [zeros] * 3)
    total = Total(layout)
    for upload in uploads[:2]:
        total.add(0, upload)
    assert not total.is_unmasked
    for seen in (*uploads, total._words.view(np.uint8)):
        assert stats.chisquare(np.bincount(seen, minlength=256)).pvalue > 1e-9


def test_a_scale_that_is_no_number_is_refused(study):
    layout, (masks, cohort) = Layout([covey.TensorType("float32", [99_999])]), masks_of(study)
    for scale in ([-1.0], [math.nan], [math.inf], []):
        with pytest.raises(Refusal, match="does not fit"):
            next(layout.encode([np.ones(99_999, "f4")], scale, masks["a"].among(cohort)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scale", [0.0, 2.0**-30, 2.0**-12])
def test_a_scale_that_is_too_small_shows_the_total_and_no_sites_value(study, dtype, scale):
    layout, totals = Layout([covey.TensorType(dtype, [99_999])]), []
    for values in ([37.25, -5e6, 5e6 + 0.5], [30.0, 7.0, 0.75]):  # the same sum
        (masks, cohort), total = masks_of(study), Total(layout)
        for own, value in zip(masks.values(), values, strict=True):
            tensors = [np.full(99_999, value, dtype)]
            total.add(0, np.concatenate([*layout.encode(tensors, [scale], own.among(cohort))]))
        totals.append(total.decode([scale])[0])
    modulus = 2.0 ** (math.frexp(scale)[1] + 12)
    assert (totals[0] == totals[1]).all()
    assert totals[0][0] == (37.75 + modulus / 2) % modulus - modulus / 2


def test_a_cohort_needs_three_keys_that_were_signed_for_the_request(study):
    (_, cohort), (_, other) = masks_of(study), masks_of(study, "another request")
    check_cohort(study, "r", cohort)
    two = {name: cohort[name] for name in "ab"}
    with pytest.raises(Refusal, match="too small"):
        check_cohort(study, "r", two)
    forged = {"key": other["c"]["key"], "signature": cohort["c"]["signature"]}
    for third in ({"c": other["c"]}, {"c": cohort["a"]}, {"c": forged}, {"hub": cohort["c"]}):
        with pytest.raises(Refusal, match="not one that it signed"):
            check_cohort(study, "r", two | third)


@pytest.mark.parametrize("fault", Fault)
def test_a_fault_shows_neither_its_site_nor_the_others_total(study, fault):
    layout = Layout([covey.TensorType("int32", [50])])
    (masks, cohort), total = masks_of(study), Total(layout)
    for name, own in masks.items():
        own_fault = fault if name == "b" else None
        upload = layout.encode([np.ones(50, "i4")], [], own.among(cohort), own_fault)
        total.add(0, np.concatenate([*upload]))
    assert total.is_unmasked and len(set(total._words[1:])) == 50
    with pytest.raises(SiteError, match=str(fault)):
        total.decode([])
