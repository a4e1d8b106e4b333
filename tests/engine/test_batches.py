import threading

import pytest

from cdfsl_jax.engine.batches import one_ahead, prefetch


def test_items_are_loaded_ahead_but_only_so_far():
    taken, third_loaded = [], threading.Event()

    def load(item):
        if item == 3:
            third_loaded.set()
        return -item

    loaded = prefetch(load, (taken.append(item) or item for item in range(100)), ahead=3)
    assert next(loaded) == 0
    assert third_loaded.wait(30)
    assert taken == [0, 1, 2, 3]
    assert list(loaded) == [-item for item in range(1, 100)]


def test_an_error_waits_for_its_turn():
    loaded = prefetch(lambda item: 6 // item, [3, 2, 0, 1], ahead=4)
    assert [next(loaded), next(loaded)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(loaded)


def test_one_ahead_gives_all_items_before_an_error():
    source = iter([1, 2, 4, 0])
    items = one_ahead(4 // number for number in source)
    assert (next(items), source.__length_hint__()) == (4, 2)
    assert (next(items), next(items)) == (2, 1)
    with pytest.raises(ZeroDivisionError):
        next(items)
