import os

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests make their tensors")
    parser.addoption(
        "--click-log", help="Criteo's 31,267-row sample; see tests/optim/test_click_recipe.py"
    )
    parser.addoption("--click-state", help="TensorFlow's final state on that log, as .npz")


def pytest_make_parametrize_id(val, argname):
    """Bytes and long texts are named by their argument. Workers must agree on every test's name,
    and bytes may hold the time, as a gzip header does."""
    is_long = isinstance(val, str) and (len(val) > 40 or not val.isprintable())
    return argname if is_long or isinstance(val, bytes) else None


def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.getoption("device") != "cpu" and item.get_closest_marker("cpu_only"):
            item.add_marker(pytest.mark.skip(reason="a test of the CPU alone"))
        if config.getoption("device") == "cpu" and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="it needs a GPU"))
        if "_TORCH_SPARSEGRAD_LIBRARY" in os.environ and item.get_closest_marker("toolchain"):
            item.add_marker(pytest.mark.skip(reason="it needs the library as it is installed"))


@pytest.fixture(autouse=True)
def device(request):
    """Every test makes its tensors on --device, and starts from one seed."""
    name = request.config.getoption("device")
    torch.manual_seed(0)
    if name == "cpu":
        yield name
    else:
        with torch.device(name):
            yield name
