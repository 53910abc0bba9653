"""Loads the compiled kernels, or says how to get them."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_OLDEST_TORCH = (2, 11)
_FOLDER = Path(__file__).resolve().parents[1]
_REBUILD = "pip install --force-reinstall --no-deps --no-build-isolation <the source folder or URL>"


def library_path(device: str = "cpu") -> str:
    """Returns the path of the shared library that gives a non-Python program this package's ops.

    ``device`` is ``"cpu"`` or ``"cuda"``. The CPU library defines the ops and has their CPU
    kernels. Load the CUDA library after it to add the GPU kernels.
    """
    if device not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}, but must be 'cpu' or 'cuda'")
    if device == "cuda":
        return str(_FOLDER / "libtorch_sparsegrad_cuda.so")
    # The test suite swaps in sanitised builds, and the CUDA kernels built for the host.
    return os.environ.get("_TORCH_SPARSEGRAD_LIBRARY") or str(_FOLDER / "libtorch_sparsegrad.so")


def _check_torch() -> None:
    version = tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])
    if version < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise ImportError(
            f"torch_sparsegrad needs torch {oldest} or later, but torch {torch.__version__} is "
            f"installed. Upgrade it with: pip install 'torch>={oldest}'"
        )


def _load(path: str) -> str | None:
    """Loads a shared library. Returns why that failed, or None if it succeeded."""
    if not os.path.exists(path):
        return f"{path} is missing"
    try:
        torch.ops.load_library(path)
    except OSError as error:
        return f"{path} does not load under torch {torch.__version__} ({error.__cause__ or error})"
    return None


_check_torch()
if _problem := _load(library_path()):
    raise ImportError(
        f"torch_sparsegrad has no kernels: {_problem}. In a source folder, build them with "
        f"`make build`, or run Python from another folder. Otherwise reinstall: {_REBUILD}"
    )
_cuda_problem = _load(library_path("cuda")) if torch.version.cuda else "this torch has no CUDA"

ops: Any = torch.ops.torch_sparsegrad
services: Any = torch.ops._torch_sparsegrad
serving_services: Any = torch.ops._torch_sparsegrad_serving
device_services: dict[str, Any] = {"cpu": torch.ops._torch_sparsegrad_cpu}
if not _cuda_problem:
    device_services["cuda"] = torch.ops._torch_sparsegrad_cuda
registrations = torch.library.Library("torch_sparsegrad", "IMPL")


def _raising_value_errors(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except RuntimeError as error:
            if any(each.is_last_refusal(str(error)) for each in device_services.values()):
                raise ValueError(*error.args) from None
            raise

    return guarded


def _keep_value_errors() -> None:
    """Makes bad input raise ValueError under every torch.

    A kernel throws std::invalid_argument, as the stable ABI has no ValueError. From 2.15 on, torch
    turns that into RuntimeError. One bad call shows whether this torch does.
    """
    try:
        services.describe_rule("")
    except ValueError:
        return
    except RuntimeError:
        from .torch_internals import wrap_ops  # it needs a torch that has passed _check_torch

        for namespace in (ops, services, serving_services, *device_services.values()):
            wrap_ops(namespace.name, _raising_value_errors)


_keep_value_errors()


def refuse_cuda(*args: object, **kwargs: object) -> None:
    raise RuntimeError(
        f"torch_sparsegrad got a CUDA tensor, but has no CUDA kernels: {_cuda_problem}. With a "
        f"CUDA build of torch, and its version of nvcc on PATH: TORCH_SPARSEGRAD_CUDA=1 {_REBUILD}"
    )


def explain_missing_cuda(op_name: str) -> None:
    if _cuda_problem:
        registrations.impl(op_name, refuse_cuda, "CUDA")
