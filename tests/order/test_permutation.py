import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from threadloader.order.permutation import MOST_LISTED, feistel, permutation


@given(st.integers(1, 3000), st.lists(st.integers(0, 2**63), min_size=6, max_size=6))
def test_the_cipher_permutes_any_length(length, keys):
    assert sorted(feistel(length, keys, np.arange(length))) == list(range(length))


def test_a_long_order_is_well_mixed():
    length, count = MOST_LISTED + 1, 100_000
    first, second = (permutation(length, key)(np.arange(count)) / length for key in (1, 2))
    for pairs in ((first[:-1], first[1:]), (first, second), (first, np.arange(count) / count)):
        cells, _, _ = np.histogram2d(*pairs, bins=10, range=[(0, 1), (0, 1)])
        assert ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 150  # chi-squared, 99 degrees
