import pytest
import torch

_NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[_NO_GPU, pytest.mark.cuda])])
def device(request):
    if request.param == "cpu":
        yield "cpu"
        return
    # The module's backward follows the user's TF32 setting, which is on by default.
    from torchcaffe.devices import exact_convolutions

    with exact_convolutions(torch.device("cuda")):
        yield "cuda"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
