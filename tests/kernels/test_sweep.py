import pytest

from .sweep import SETUPS, sweep


@pytest.mark.slow
@pytest.mark.parametrize(("isa", "threads"), SETUPS)
def test_kernels_are_right_and_spare_the_heap(isa, threads):
    start = 40 * SETUPS.index((isa, threads))
    sweep(range(start, start + 40), isa, threads)
