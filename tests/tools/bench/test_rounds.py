import itertools

import pytest

from threadloader.tools.bench.rounds import alternate, median_ratio


def test_runs_take_turns_and_every_other_round_goes_backwards():
    turn = itertools.count().__next__
    assert alternate({"a": turn, "b": turn}, rounds=3) == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_the_ratio_is_taken_within_each_round():
    # The ratio of the medians would be 1.5.
    assert median_ratio([30, 300, 150], [10, 100, 100]) == 3


def test_unequal_numbers_of_rounds_are_refused():
    with pytest.raises(ValueError):
        median_ratio([1, 2], [1])
