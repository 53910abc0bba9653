"""Tests every op on the generated calls from tests/samples."""

import random

import pytest
import torch
from generated_calls import run_suite
from helpers import all_ops, same_bits, threads
from hypothesis import given
from hypothesis import strategies as st
from processes import python
from samples import MAKERS, Draw
from samples.sharding import NOT_TRACED
from torch.utils._pytree import tree_map_only

each_op = pytest.mark.parametrize("name", sorted(MAKERS))
seeds = st.integers(0, 2**32)


def test_every_op_has_generated_calls():
    assert set(all_ops()) == {name.split()[0] for name in MAKERS}


@each_op
@given(seed=seeds)
def test_matches_float64_reference(name, seed):
    MAKERS[name](Draw(random.Random(seed))).check()


@each_op
@pytest.mark.parametrize("size", ["small", "empty"])
def test_each_spoiled_argument_is_refused(name, size):
    for seed in range(6):
        sample = MAKERS[name](Draw(random.Random(seed), size))
        assert sample.spoilers
        for spoiler in sample.spoilers:
            sample.check_spoiled(spoiler)
        sample.check()


@pytest.mark.parametrize("name", sorted(MAKERS.keys() - NOT_TRACED))
def test_opcheck(name):
    sample = MAKERS[name](Draw(random.Random(3), "small", 4, torch.float64))
    arguments = tree_map_only(torch.Tensor, torch.Tensor.contiguous, sample.arguments)
    differentiable = {
        "data",
        "table",
        "tables",
        "params",
        "values",
        "flat_values",
        "part_values",
        "padded",
    }
    if name.startswith("sparse_segment"):
        differentiable.add("grad")
    if name in ("sparse_dense_matmul_with_csr_input", "ragged_expand", "embedding_bag"):
        differentiable |= {"embedding_table", "rows", "weights"}
    for key in differentiable & arguments.keys() if not name.startswith("_") else ():
        tree_map_only(
            torch.Tensor, lambda t: t.requires_grad_(t.is_floating_point()), arguments[key]
        )
    schema, arguments = sample.op._schema.arguments, sample.pack(arguments)
    positional = [
        arguments.get(each.name, each.default_value) for each in schema if not each.kwarg_only
    ]
    keywords = {each.name: arguments[each.name] for each in schema if each.kwarg_only}
    torch.library.opcheck(sample.op, tuple(positional), keywords)


@each_op
@pytest.mark.parametrize("width", [1, 24])
def test_same_bits_with_any_number_of_threads(name, width):
    # The references of the variant ops and _ragged_max_grad are too slow for the "large" size.
    size = "many" if "variant" in name or name == "_ragged_max_grad" else "large"
    sample = MAKERS[name](Draw(random.Random(width), size, width, torch.float32))
    pristine, results = tree_map_only(torch.Tensor, torch.clone, sample.arguments), []
    for count in (5, 2, 1):
        with threads(count):
            results.append(sample.check() if count == 5 else sample.run())
        sample.arguments = tree_map_only(torch.Tensor, torch.clone, pristine)
    assert same_bits(results[0], results[1]) and same_bits(results[0], results[2])


@pytest.mark.cpu_only
@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_each_vector_path_gives_the_same_bits(isa, tmp_path):
    file = tmp_path / "results.pt"
    forced = python(
        "tests/generated_calls.py",
        "--suite",
        "vectors",
        "--save",
        file,
        env={"TORCH_SPARSEGRAD_ISA": isa},
        check=False,
    )
    if "this processor goes up to" in forced.stderr:
        assert isa != "baseline"
        pytest.skip(f"this processor has no {isa}")
    assert forced.returncode == 0, forced.stderr
    for theirs, ours in zip(torch.load(file), run_suite("vectors", sorted(MAKERS)), strict=True):
        assert same_bits(theirs, ours)
