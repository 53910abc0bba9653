"""Tests how the package loads its compiled kernels."""

import pytest
import torch
from processes import python

import torch_sparsegrad as tsg

pytestmark = [pytest.mark.toolchain, pytest.mark.cpu_only]


def test_too_old_a_torch():
    result = python(
        "-c", "import torch; torch.__version__ = '2.9.1'; import torch_sparsegrad", check=False
    )
    assert "needs torch 2.11 or later, but torch 2.9.1 is installed" in result.stderr


@pytest.mark.parametrize(
    ("contents", "cause"), [(None, "is missing"), (b"not a library", "does not load under torch")]
)
def test_a_missing_or_unloadable_library(tmp_path, contents, cause):
    if contents:
        (tmp_path / "library.so").write_bytes(contents)
    variables = {"_TORCH_SPARSEGRAD_LIBRARY": str(tmp_path / "library.so")}
    last_line = python(
        "-c", "import torch_sparsegrad", env=variables, check=False
    ).stderr.splitlines()[-1]
    assert cause in last_line and "pip install" in last_line


def test_a_cuda_tensor_without_cuda_kernels():
    if tsg._base.library._cuda_problem is None:
        pytest.skip("this build has CUDA kernels")
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    with pytest.raises(RuntimeError, match="TORCH_SPARSEGRAD_CUDA=1 pip install"):
        torch.ops.torch_sparsegrad.gather.default.redispatch(cuda, torch.ones(1), torch.tensor([0]))


def test_only_bad_input_becomes_a_value_error():
    gather = torch.ops.torch_sparsegrad.gather
    for op in (gather, gather.default):
        with pytest.raises(ValueError, match="indices is float32"):
            op(torch.ones(2), torch.ones(2))
        with pytest.raises(RuntimeError, match="missing value for argument 'indices'"):
            op(torch.ones(2))


def test_a_freed_storage_is_refused():
    table = torch.ones(4, 2)
    table.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage holds only 0 bytes"):
        tsg.gather(table, torch.tensor([1]))


def test_an_in_place_op_leaves_a_lazy_clone_alone():
    original = torch.ones(2, 2)
    parameter = original._lazy_clone().requires_grad_()
    parameter.grad = torch.ones(2, 2)
    tsg.optim.Adagrad([parameter], lr=0.5).step()
    assert original.eq(1).all() and parameter.eq(0.5).all()
