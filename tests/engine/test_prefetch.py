import threading

import pytest

from cdfsl_jax.engine.prefetch import prefetch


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
