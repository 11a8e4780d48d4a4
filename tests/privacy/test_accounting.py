import itertools
import math

import pytest

from covey import privacy
from covey.privacy import FixedSize, Gaussian, HandPicked, Poisson, Tree, spent
from covey.privacy import guarantees as ledger


@pytest.fixture(autouse=True)
def dp(need):
    return need("dp_accounting")


def exact_delta(epsilon, noise):
    """Of one Gaussian release of sensitivity 1 (Balle and Wang, 2018)."""
    above, below = (math.erfc((epsilon * noise + s / (2 * noise)) / 2**0.5) / 2 for s in (-1, 1))
    return above - math.exp(epsilon) * below


def test_the_known_figure_and_the_tighter_accountant():
    run = {"noise_multiplier": 1.3, "sampling_rate": 0.0025, "rounds": 6000, "delta": 1e-5}
    assert privacy.epsilon(**run) == pytest.approx(0.724223, abs=1e-6)
    assert 0.6 < privacy.epsilon(**run, accountant="pld") < 0.7
    assert spent(
        Gaussian(1.3), Poisson(0.0025), 6000, 1e-5, accountant="rdp"
    ).epsilon == privacy.epsilon(**run)


def test_the_ledger_takes_the_tighter_bound():
    found = [spent(Gaussian(1.0), Poisson(0.05), rounds, 1e-5) for rounds in range(95, 101)]
    assert found[-1].epsilon == pytest.approx(3.5022, abs=5e-4) and "PLD" in found[-1].bound
    assert all(a.epsilon < b.epsilon for a, b in itertools.pairwise(found))
    assert "RDP" in spent(Gaussian(1.0), Poisson(0.05), 100, 1e-30).bound  # below the grid's reach
    for sampling, noise in ((Poisson(1.0), 2.0), (HandPicked(4), 2.0), (FixedSize(3, 3), 1.0)):
        epsilon = spent(Gaussian(4.0), sampling, 4, 1e-5).epsilon
        assert exact_delta(epsilon, noise) == pytest.approx(1e-5)


@pytest.mark.parametrize("noise", [0.3, 8.0])
def test_both_accountants_bound_the_exact_gaussian(noise):
    run = {"noise_multiplier": noise, "rounds": 4, "delta": 1e-5}
    assert 0.99e-5 < exact_delta(privacy.epsilon(**run, accountant="pld"), noise / 2) < 1.0001e-5
    assert exact_delta(privacy.epsilon(**run), noise / 2) < 1e-5


def test_the_ends():
    assert privacy.epsilon(noise_multiplier=0, delta=1e-5) == math.inf
    assert privacy.epsilon(noise_multiplier=1e-4, delta=1e-5, accountant="pld") > 1e7
    assert privacy.epsilon(noise_multiplier=1, sampling_rate=0, delta=1e-5) == 0
    for sampling in (Poisson(0.5), FixedSize(1, 2), HandPicked(0)):
        assert spent(Gaussian(0.0), sampling, 0, 1e-5).epsilon == 0
    assert spent(Gaussian(0.0), FixedSize(1, 2), 1, 1e-5).epsilon == math.inf


@pytest.mark.parametrize("noise", [1e-25, 1e-160, 1e-300])
def test_next_to_no_noise_is_never_taken_for_perfect_privacy(noise):
    for sampling in (Poisson(0.5), Poisson(1.0), FixedSize(1, 2), HandPicked(1)):
        assert spent(Gaussian(noise), sampling, 1, 1e-5).epsilon > 1e40


def test_orders_that_are_left_out_are_not_logged(caplog):
    privacy.epsilon(noise_multiplier=1.01, sampling_rate=0.3, delta=1e-5)
    assert not caplog.records


@pytest.mark.parametrize(
    ("accountant", "rate"),
    [("rdp", 1.0), *(pytest.param(a, 0.01, marks=pytest.mark.slow) for a in ("rdp", "pld"))],
)
def test_the_inverse_is_safe_and_tight(accountant, rate):
    run = {"sampling_rate": rate, "rounds": 200, "delta": 1e-6, "accountant": accountant}
    noise = privacy.noise_multiplier(epsilon=1.5, **run)
    assert privacy.epsilon(noise_multiplier=noise, **run) <= 1.5
    assert privacy.epsilon(noise_multiplier=noise * 0.999, **run) > 1.5


@pytest.mark.parametrize(
    ("kind", "sampling"),
    [
        (Gaussian, HandPicked(3)),
        (Tree, HandPicked(2, separation=20)),
        pytest.param(Gaussian, Poisson(0.1), marks=pytest.mark.slow),
        pytest.param(Gaussian, FixedSize(10, 100), marks=pytest.mark.slow),
    ],
)
def test_the_ledgers_inverse(kind, sampling):
    noise = privacy.noise_for(sampling, epsilon=4.0, delta=1e-5, rounds=50, mechanism=kind)
    assert 3.99 < spent(kind(noise), sampling, 50, 1e-5).epsilon <= 4


def test_fixed_cohorts_pay_for_replacing_a_client(dp):
    guarantee = spent(Gaussian(2.0), FixedSize(10, 1000), 100, 1e-5)
    accountant = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_ONE)
    event = dp.SampledWithoutReplacementDpEvent(1000, 10, dp.GaussianDpEvent(1.0))
    assert guarantee.epsilon == pytest.approx(accountant.compose(event, 100).get_epsilon(1e-5))
    assert guarantee.epsilon > 2 * spent(Gaussian(2.0), Poisson(0.01), 100, 1e-5).epsilon
    assert "without replacement" in guarantee.bound
    assert "replaced" in guarantee.neighbours
    assert "who was sampled" in guarantee.unprotected[0]


def test_hand_picked_cohorts_pay_for_each_participation():
    guarantee = spent(Gaussian(3.0, unprotected=("x",)), HandPicked(9), 1000, 1e-5)
    assert exact_delta(guarantee.epsilon, 1.0) == pytest.approx(1e-5)
    assert guarantee.unprotected == ("x",)


@pytest.mark.parametrize("rounds", [1, 7, 8, 1000])
def test_a_tree_with_one_participation_matches_the_library(dp, rounds):
    accountant = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_SPECIAL)
    expected = accountant.compose(dp.SingleEpochTreeAggregationDpEvent(2.0, rounds))
    found = spent(Tree(2.0), HandPicked(1), rounds, 1e-5, accountant="rdp").epsilon
    assert found == pytest.approx(expected.get_epsilon(1e-5))


def test_the_trees_bound_holds_for_every_pattern_of_participation():
    for rounds, count, gap in itertools.product(range(1, 14), range(1, 5), range(1, 5)):
        spans = [(i << h, (i + 1) << h) for h in range(4) for i in range(rounds >> h)]
        worst = max(
            (
                sum(sum(start <= t < stop for t in joined) ** 2 for start, stop in spans)
                for joined in itertools.combinations(range(rounds), count)
                if all(b - a >= gap for a, b in itertools.pairwise(joined))
            ),
            default=0,
        )
        bound = ledger._tree_sensitivity_squared(HandPicked(count, separation=gap), rounds)
        assert bound >= worst
        assert bound == worst or gap > 1 or count > rounds


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: spent(None, Poisson(0.1), 1, 1e-5), "no privacy guarantee"),
        (lambda: spent(Tree(1.0), Poisson(0.1), 1, 1e-5), "gains nothing from random"),
        (lambda: spent(Tree(1.0), FixedSize(1, 9), 1, 1e-5), "gains nothing from random"),
        (lambda: spent(Gaussian(1.0), HandPicked(3), 2, 1e-5), "at most once"),
        (lambda: spent(Gaussian(1.0), 0.1, 2, 1e-5), "Poisson, FixedSize or HandPicked"),
        (lambda: spent(Gaussian(1.0), Poisson(0.1), 2, 0), r"delta must lie in \(0, 1\)"),
        (lambda: FixedSize(11, 10), "from 1 to 10"),
        (lambda: Poisson(10), r"\[0, 1\]"),
        (lambda: privacy.epsilon(noise_multiplier=math.nan, delta=0.1), "noise_multiplier"),
        (lambda: privacy.epsilon(noise_multiplier=1, rounds=2.5, delta=0.1), "whole number"),
        (lambda: privacy.epsilon(noise_multiplier=1, delta=0.1, accountant="x"), "'rdp', 'pld'"),
        (lambda: privacy.noise_multiplier(epsilon=0, delta=0.1), "epsilon must lie"),
        (lambda: privacy.noise_multiplier(epsilon=1e-9, delta=1e-15), "No noise reaches"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
