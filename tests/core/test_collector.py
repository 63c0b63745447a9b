import gc
import os

import pytest

from torchcaffe.core.collector import paused_collection


def test_the_collector_is_left_as_it_was():
    with pytest.raises(KeyError), paused_collection():
        with paused_collection():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
    gc.disable()
    with paused_collection():
        pass
    was_enabled = gc.isenabled()
    gc.enable()
    assert not was_enabled


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_that_is_forked_meanwhile_collects():
    with paused_collection():
        if not (child := os.fork()):
            os._exit(not gc.isenabled())
    assert os.waitpid(child, 0)[1] == 0
