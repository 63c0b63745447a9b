import functools
from importlib import import_module

import pytest

# Each export lists and parses all of torch's operators anew, which takes longer than a small net.
_LISTINGS = {
    "torch._export.utils": "_materialize_cpp_cia_ops",
    "torch.onnx._internal.exporter._schemas": "op_signature_from_function",
    "onnxscript._framework_apis.torch_2_11": "get_torchlib_ops",
}


@pytest.fixture(scope="session", autouse=True)
def operators_listed_once():
    with pytest.MonkeyPatch.context() as patch:
        for path, name in _LISTINGS.items():
            try:
                function = getattr(import_module(path), name)
            except (ImportError, AttributeError):  # another version, which is only slower
                continue
            patch.setattr(f"{path}.{name}", functools.cache(function))
        yield
