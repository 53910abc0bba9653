"""What a step allocates, as torch's profiler sees it, and what stays behind."""

import json
import resource
from pathlib import Path

import pytest
import torch
from helpers import both_modes
from processes import python

import torch_sparsegrad as tsg

pytestmark = pytest.mark.cpu_only


def peak_bytes(action, tmp_path):
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    changes = sorted(
        (event["ts"], event["args"]["Bytes"]) for event in events if event["name"] == "[memory]"
    )
    return int(torch.tensor([change for _, change in changes]).cumsum(0).max())


def step_bytes(rows, width, ids, fused, tmp_path, weights=None, dtype=None):
    """Returns the peak bytes that the first step allocates, not counting its output."""
    table = tsg.nn.EmbeddingBag(rows, width, fused=fused, dtype=dtype)
    optimizer = tsg.optim.FTRL(table.parameters(), warm_start=True)
    offsets, grad = torch.arange(len(ids)), torch.ones(len(ids), width, dtype=dtype)

    def step():
        out = table(ids, offsets, weights)
        out.backward(grad)
        optimizer.step()

    return peak_bytes(step, tmp_path) - grad.nbytes


@both_modes
def test_no_allocation_grows_with_the_table(fused, tmp_path):
    ids = torch.randint(10**5, (20_000,))
    small, large = (step_bytes(rows, 1, ids, fused, tmp_path) for rows in (10**5, 10**7))
    assert large <= 1.25 * small  # grouping the larger table's ids may need words twice as wide


def test_no_allocation_grows_with_a_stacks_tables(tmp_path):
    ids, peaks = torch.randint(10**4, (2_000, 10)), []
    for rows in (10**4, 10**6):
        tables = {f"t{i}": tsg.nn.EmbeddingBag(rows, 1, fused=True) for i in range(10)}
        stack = tsg.nn.EmbeddingStack(tables)
        step = tsg.optim.RowwiseAdagrad(stack.parameters()).step
        peaks.append(peak_bytes(lambda s=stack, f=step: (s(ids).sum().backward(), f()), tmp_path))
    assert peaks[1] <= 1.25 * peaks[0]


@pytest.mark.toolchain
@pytest.mark.parametrize(("count", "rows"), [(8, 2**21), (500, 2**14)])
def test_building_a_stack_takes_one_table_more(count, rows):
    script = f"""
import sys, torch_sparsegrad as tsg
sys.path.append("benchmarks")
from resident import peak_during, resident
tsg.nn.EmbeddingStack(dict(first=tsg.nn.EmbeddingBag(2**14, 8)))
tables = {{str(i): tsg.nn.EmbeddingBag({rows}, 8) for i in range({count})}}
before = resident()
print(peak_during(lambda: tsg.nn.EmbeddingStack(tables)) - before)
"""
    modules_and_huge_pages = 2**23
    assert int(python("-c", script).stdout) <= rows * 8 * 4 + modules_and_huge_pages


@pytest.mark.parametrize(("rows", "width"), [(10**7, 1), (10**5, 128), (10, 2048)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_fused_step_needs_at_most_64_bytes_an_id(rows, width, dtype, tmp_path):
    count = 10_000 if width > 128 else 50_000  # the worst case: weighted, with one id a bag
    ids, weights = torch.randint(rows, (count,)), torch.rand(count, dtype=dtype)
    assert step_bytes(rows, width, ids, True, tmp_path, weights, dtype) <= 64 * count


@pytest.mark.toolchain
def test_sharding_saving_and_loading_take_a_ranks_share(tmp_path):
    program = f"""
import pathlib, sys
sys.path.append("benchmarks")
from ranks import on_ranks
from sharding import peaks
for world, loads in ((2, False), (3, True)):
    print(*on_ranks(world, peaks, pathlib.Path({str(tmp_path)!r}), 2**19, loads).values())
"""
    sharding, saving, _, loading = map(float, python("-c", program).stdout.split())
    assert all(0.95 < share < 1.1 for share in (sharding, saving, loading))


def test_ragged_memory_follows_the_values(tmp_path):
    values = torch.randn(100_000, requires_grad=True)
    rt = tsg.RaggedTensor.from_row_lengths(values, [90_000] + [1] * 10_000)
    used = peak_bytes(lambda: (rt.softmax(1) * rt).mean(1).sum().backward(), tmp_path)
    assert used <= 8 * values.nbytes


@pytest.mark.toolchain
def test_a_result_past_a_memory_cap_is_refused():
    script = """
import resource, torch, torch_sparsegrad as tsg
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
for segment in (2**29, 2**31 - 2, 2**40, 0):
    try:
        print(tsg.sparse_segment_sum(torch.ones(1, 1), torch.tensor([0]), torch.tensor([segment])))
    except (RuntimeError, IndexError) as error:
        print(error)
"""
    lines = python("-c", script).stdout.splitlines()
    assert "float32 tensor of shape [536870913, 1]" in lines[0]
    assert all("DefaultCPUAllocator: can't allocate memory" in line for line in lines[:2])
    assert f"segment_ids[0] = {2**40} is outside" in lines[2] and lines[3] == "tensor([[1.]])"


def test_a_full_gpu_raises_torchs_own_type(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("embedding_bag: CUDA out of memory. A float32 tensor needs 8 bytes")

    table, ids = tsg.nn.EmbeddingBag(2, 2), torch.tensor([[1]])
    table(ids).sum().backward()
    optimizer = tsg.optim.SGD(table.parameters())
    monkeypatch.setattr(tsg._tables.lookup, "_look_up", fail)
    monkeypatch.setattr(tsg.optim._base, "_update", fail)
    for action in (lambda: table(ids), torch.no_grad()(lambda: table(ids)), optimizer.step):
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            action()


@pytest.mark.parametrize("kind", [tsg.nn.EmbeddingBag, tsg.distributed.ShardedEmbeddingBag])
@both_modes
def test_accumulation_takes_memory_by_the_distinct_rows(kind, fused, tmp_path):
    table = kind(4096, 16, fused=fused)

    def accumulate(passes):
        table.zero_grad()
        for _ in range(passes):
            table(torch.randint(4096, (256, 20))).sum().backward()

    few, many = (peak_bytes(lambda n=n: accumulate(n), tmp_path) for n in (10, 100))
    assert many < 1.2 * few < 20 * table.weight.nbytes


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.toolchain  # a sanitiser holds freed memory back
@pytest.mark.parametrize("steps", [4_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_does_not_grow(steps):
    tables = {"fused": tsg.nn.EmbeddingBag(99, 4, fused=True), "sparse": tsg.nn.EmbeddingBag(99, 4)}
    model = torch.nn.ModuleList(
        [
            tsg.nn.EmbeddingBagCollection(tables),
            tsg.distributed.ShardedEmbeddingBag(99, 4, fused=True),
        ]
    )
    optimizers = [
        tsg.optim.FTRL(model[0].parameters(), warm_start=True),
        tsg.optim.Adagrad(model[1].parameters()),
    ]
    ids = torch.randint(99, (4, 3))
    # Negative steps are a warm-up, as Python's free lists grow for the first 2,000 steps.
    for step in range(-2_500, steps):
        if step == 0:
            before = resident_bytes()
        out = (
            sum(model[0](dict.fromkeys(tables, ids)).values())
            + tables["fused"](ids)
            + model[1](ids)
        )
        tsg.RaggedTensor.from_padded(out).softmax(1).max(1).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert resident_bytes() - before < 2**18


@pytest.mark.slow
@both_modes
def test_the_last_row_of_a_table_past_2_to_the_31_elements(fused):
    rows, width = 2**27 + 5, 16
    table = tsg.nn.EmbeddingBag.from_pretrained(
        torch.zeros(rows, width, dtype=torch.bfloat16), freeze=False, fused=fused
    )
    optimizer = tsg.optim.Adagrad(table.parameters(), lr=0.5)
    ids = torch.tensor([[rows - 1]], dtype=torch.int32)
    table(ids).backward(torch.ones(1, width, dtype=torch.bfloat16))
    optimizer.step()
    assert table(ids).tolist() == [[-0.5] * width] and table.weight.count_nonzero() == width
    assert optimizer.state[table.weight]["sum"][-1].tolist() == [1] * width
