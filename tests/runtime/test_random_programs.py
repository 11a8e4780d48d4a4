import pytest
from runtime.conformance import plain
from runtime.random_programs import ANY, assert_close, draw, seeds

import covey


@pytest.mark.parametrize("seed", seeds(quick=2, total=25))
def test_local_agrees_with_reference(seed):
    empty = seed % 3 == 0  # where a mean is an error, and an extreme is too large to hash
    allowed = [move for move in ANY if not (empty and move in ("mean", "extreme", "reduction"))]
    program, argument_for = draw(seed, allowed)
    for clients in (0 if empty else 1, 19):
        argument = argument_for(clients)
        with covey.runtime.reference():
            expected = program(argument)
        results = []
        for options in ({"workers": 1}, {"workers": 2}, {"workers": 5}, {"lanes": 4}):
            with covey.runtime.local(**options):
                results.append(program(argument))
            assert_close(results[-1], expected)
        assert plain(results[0]) == plain(results[1]) == plain(results[2])
