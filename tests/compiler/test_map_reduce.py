import random

import pytest
from runtime.conformance import variance_program
from runtime.random_programs import (
    ONE_PLACE,
    UPWARD,
    Body,
    assert_close,
    random_member,
    random_value,
    seeds,
)

import covey
from covey import CLIENTS, SERVER, FederatedType
from covey.compiler import to_map_reduce_form

ROUND = "float32@SERVER", "{float32}@CLIENTS"


def drive(form, state, clients, rng):
    """Runs a round from its parts, with a random tree of merges."""
    sent = form.prepare(state)

    def fold(group):
        if rng.random() < 0.3 + 0.5 * (len(group) < 2):
            total = form.zero()
            for data in group:
                total = form.accumulate(total, form.work(data, sent))
            return total
        cut = rng.randint(0, len(group))
        return form.merge(fold(group[:cut]), fold(group[cut:]))

    return form.update(state, form.report(fold(clients)))


@pytest.mark.parametrize("seed", seeds(quick=1, total=15))
def test_the_parts_reproduce_the_round(seed):
    rng = random.Random(seed)
    state_type = FederatedType(random_member(rng), SERVER)
    data_type = FederatedType((random_member(rng), "int32*"), CLIENTS)

    @covey.federated_computation(state_type, data_type)
    def round_(state, data):
        body = Body(rng, [state, data, data[1]], [*ONE_PLACE, "broadcast", "select"], seed % 2 / 2)
        body.grow(8)
        totals = [getattr(body, rng.choice([*UPWARD[:1], *UPWARD[2:]]))() for _ in range(3)]
        new = covey.federated_map(body.function(state_type.member), (body.at(SERVER), *totals))
        return new, covey.federated_zip(totals)

    form = to_map_reduce_form(round_)
    assert not any(part.type_signature.contains(FederatedType) for part in vars(form).values())
    state, clients = random_value(rng, state_type, 0), random_value(rng, data_type, 7)
    with covey.runtime.reference():
        expected = round_(state, clients)
    for _ in range(3):
        assert_close(drive(form, state, clients, rng), expected)


def test_a_round_without_clients_work():
    round_ = covey.federated_computation(*ROUND)(
        lambda state, _: (covey.federated_map(lambda x: x + 1, state), state)
    )
    assert drive(to_map_reduce_form(round_), 1.0, [5.0], random.Random(0)) == (2, 1)


def test_two_stages_are_refused_with_the_reason():
    round_ = covey.federated_computation(*ROUND)(lambda state, x: (state, variance_program()(x)))
    with pytest.raises(ValueError, match=r"needs 2 stages.*result of federated_mean"):
        to_map_reduce_form(round_)


@pytest.mark.parametrize("other", [variance_program(), len])
def test_what_is_no_round_is_refused(other):
    with pytest.raises(TypeError, match=r"A round has the type|must be a computation"):
        to_map_reduce_form(other)


def test_a_random_draw_is_not_made_twice():
    draw = covey.python_computation(returns="float32")(lambda: random.random())

    @covey.federated_computation(*ROUND)
    def round_(state, _):
        noise = covey.federated_eval(draw, SERVER)
        return noise, covey.federated_sum(covey.federated_broadcast(noise))

    with pytest.raises(ValueError, match="may answer differently"):
        to_map_reduce_form(round_)
