"""What a cluster's workers are sent."""

import pickle

import covey


def test_a_slice_of_strings_is_pickled_without_the_rest():
    whole = covey.Dataset.from_tensor_slices([f"line {number}" for number in range(10_000)])
    sent = pickle.dumps(covey.Dataset.from_tensor_slices(whole.skip(7).take(2).columns()))
    assert list(pickle.loads(sent)) == ["line 7", "line 8"]
    assert len(sent) < 2000
