import pytest

import covey
from covey import SERVER
from covey.templates import IterativeProcess, MeasuredProcess, MeasuredProcessOutput, is_stateful

STATE, INTS = "int32@SERVER", "{int32}@CLIENTS"


def initial(value):
    return covey.federated_computation(lambda: covey.federated_value(value, SERVER))


def round_(body, *types):
    return covey.federated_computation(body, *types)


def test_a_measured_process_carries_its_state():
    def body(state, x):
        total = covey.federated_sum(x)
        return MeasuredProcessOutput(
            covey.federated_map(lambda n: n + 1, state), total, {"n": state}
        )

    process = MeasuredProcess(initial(0), round_(body, STATE, INTS))
    output = process.next(process.next(process.initialize(), [1]).state, [1, 2])
    assert (output.state, output.result, output.measurements) == (2, 3, {"n": 1})
    assert is_stateful(process) and str(process.state_type) == STATE


def test_the_state_may_be_the_only_argument_and_more_general_than_the_first():
    process = IterativeProcess(
        initial((1, ())), round_(lambda s: s, "<'int32'(shape=None),<>>@SERVER")
    )
    assert process.next(process.initialize()) == (1, ())


@pytest.mark.parametrize(("value", "type_"), [((), "<>"), (((), {"a": ()}), "<<>,<a=<>>>")])
def test_an_empty_state_is_stateless(value, type_):
    next_fn = round_(lambda state, x: (state, x), f"{type_}@SERVER", INTS)
    assert not is_stateful(IterativeProcess(initial(value), next_fn))


@pytest.mark.parametrize(
    ("initialize", "next_fn", "message"),
    [
        (lambda: 0, round_(lambda s: s, STATE), "initialize_fn must be a computation"),
        (initial(0), round_(lambda s: s), "next_fn must be a computation"),
        (round_(lambda s: s, STATE), round_(lambda s: s, STATE), "must have no parameter"),
        (initial(0.5), round_(lambda s: s, STATE), "must take .* float32@SERVER.* int32@SERVER"),
        (initial(0), initial(0), "takes nothing"),
        (initial(0), round_(lambda s, x: (x, s), STATE, INTS), "must return the state"),
        (initial(0), round_(lambda p: p, f"<<{STATE},{INTS}>,bool>"), "must take"),
        (initial(0), round_(lambda s, x: ((s, x), s), STATE, INTS), "must return the state"),
    ],
)
def test_a_process_whose_parts_do_not_fit_is_refused(initialize, next_fn, message):
    with pytest.raises(TypeError, match=message):
        IterativeProcess(initialize, next_fn)


def test_a_measured_process_must_return_its_output_type():
    with pytest.raises(TypeError, match="MeasuredProcessOutput"):
        MeasuredProcess(initial(0), round_(lambda s: (s, s, s), STATE))
