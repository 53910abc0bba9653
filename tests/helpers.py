import contextlib
import cProfile
import gc

import numpy as np
import pytest
import torch
from processes import ROOT

import torch_sparsegrad as tsg

TOLERANCE = {torch.float64: 1e-12, torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
SAVES_PACKAGES = torch.__version__ >= "2.13"
needs_packages = pytest.mark.skipif(not SAVES_PACKAGES, reason="this torch cannot save a package")

both_modes = pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])


def golden(name):
    """Returns TensorFlow's stored test vectors, as {case: {field: array}}."""
    cases = {}
    with np.load(ROOT / "tests" / "golden" / f"{name}.npz", allow_pickle=False) as file:
        for key in file:
            case, field = key.split("/")
            cases.setdefault(case, {})[field] = file[key]
    return cases


def each_golden(name):
    cases = golden(name)
    return pytest.mark.parametrize(("name", "case"), cases.items(), ids=list(cases))


def assert_golden(got, want):
    got, want = got.detach().cpu(), torch.tensor(want, device="cpu")
    assert got.shape == want.shape
    if got.is_floating_point():
        tolerance = TOLERANCE[got.dtype]
        torch.testing.assert_close(got.double(), want.double(), rtol=tolerance, atol=tolerance)
    else:
        assert got.dtype == want.dtype and torch.equal(got, want)


def five_rows(**options):
    """Returns a trainable table of width 1 whose rows hold 1 to 5."""
    return tsg.nn.EmbeddingBag.from_pretrained(
        torch.arange(1.0, 6.0)[:, None], freeze=False, **options
    )


def flat(tensor):
    return tensor.detach().to_dense().flatten().tolist()


def snapshot(*optimizers):
    """Returns copies of the optimizers' parameters and state tensors."""
    return [
        tensor.detach().clone()
        for optimizer in optimizers
        for parameter, state in optimizer.state.items()
        for tensor in (parameter, *state.values())
        if isinstance(tensor, torch.Tensor)
    ]


def same_bits(first, second):
    return len(first) == len(second) and all(map(torch.equal, first, second))


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def count_calls(action):
    """Counts the function calls that `action` makes, to show a quadratic cost without a clock."""
    profile = cProfile.Profile()
    gc.disable()  # a garbage collection would add the calls of finalizers and of hypothesis's hook
    try:
        profile.runcall(action)
    finally:
        gc.enable()
    return sum(entry.callcount for entry in profile.getstats())


def all_ops():
    names = torch._C._dispatch_get_all_op_names()
    return sorted(name.split("::")[1] for name in names if name.startswith("torch_sparsegrad::"))
