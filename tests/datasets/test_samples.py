import copy
import gc
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from threadloader.datasets.samples import Samples

names = st.text(st.characters(categories=["L", "N", "Cs", "So"]), max_size=6)
folders = st.lists(st.tuples(names, st.integers(0, 9), st.lists(names, max_size=4)), max_size=4)
NEW = ("new.jpg", 3)
OPERATIONS = [
    lambda items, n: items[n],
    lambda items, n: items[np.int64(n)],
    lambda items, n: items[torch.tensor(n)],
    lambda items, n: items["a"],
    lambda items, n: items[n::2],
    lambda items, n: items[:n:-1],
    lambda items, n: items.__setitem__(n, NEW),
    lambda items, n: items.__setitem__(slice(n, None), [NEW]),
    lambda items, n: items.__delitem__(slice(n)),
    lambda items, n: items.insert(n, NEW),
    lambda items, n: items.append(NEW),
    lambda items, n: items.extend(items),
    lambda items, n: items.__iadd__([NEW]),
    lambda items, n: items.pop(n),
    lambda items, n: items.remove(items[n]),
    lambda items, n: items.reverse(),
    lambda items, n: items.clear(),
    lambda items, n: items.sort(key=lambda sample: sample[1], reverse=True),
    lambda items, n: random.Random(n).shuffle(items),
    lambda items, n: random.Random(n).sample(items, 2),
    lambda items, n: ([NEW] + items, items + [NEW], items + items, items * 2, 2 * items),
    lambda items, n: (NEW in items, items.count(NEW), items.index(items[n]), [*reversed(items)]),
    lambda items, n: [each.append(NEW) for each in (items.copy(), copy.copy(items))],
    lambda items, n: (pickle.loads(pickle.dumps(items)), copy.deepcopy(items), repr(items)),
]


def outcome(operation, items, number):
    try:
        return operation(items, number)
    except (IndexError, TypeError, ValueError) as error:
        return type(error)


@pytest.mark.parametrize("first", range(len(OPERATIONS)))
@settings(max_examples=20)
@given(folders, st.lists(st.sampled_from(OPERATIONS), max_size=3), st.integers(-6, 6))
def test_does_what_a_list_does(first, folders, later, number):
    ours = Samples(folders)
    theirs = [(prefix + name, label) for prefix, label, names in folders for name in names]
    for operation in (OPERATIONS[first], *later):
        assert outcome(operation, ours, number) == outcome(operation, theirs, number)
        assert list(ours) == theirs and len(ours) == len(theirs)
        assert ours == theirs and theirs == ours and ours != [*theirs, NEW]


def test_reading_leaves_it_packed():
    names = [f"n01440764_{number}.JPEG" for number in range(3000)]
    tracemalloc.start()
    try:
        samples = Samples([("/data/imagenet/train/n01440764/", 0, names)])
        assert samples == samples[:] and NEW not in samples
        gc.collect()  # empties the interpreter's stock of freed tuples
        packed = tracemalloc.get_traced_memory()[0]
        samples.append(NEW)
        assert packed < tracemalloc.get_traced_memory()[0] / 3
    finally:
        tracemalloc.stop()
