"""Benchmarks the SparseCore and compact layouts against the plain layout."""

import io
import warnings
from functools import partial
from typing import Any

import ours
import torch
from timing import Row, Settings, race
from workloads import POOLED, Batch, Workload, click_ids

import torch_sparsegrad as tsg

CORES = 4


def pack(workload: Workload, batch: Batch, replicas: int = 1) -> tsg.sparsecore.CsrInput:
    return tsg.sparsecore.convert_to_csr(
        batch.ids,
        batch.offsets,
        num_embeddings=workload.rows,
        combiner=workload.mode,
        num_replicas=replicas,
        num_sparsecores_per_device=CORES,
    )


def csr_update(ops: Any, csr: tsg.sparsecore.CsrInput, grad: torch.Tensor, state: Any) -> None:
    ops.sparse_dense_matmul_grad_with_ftrl_and_csr_input_(
        *(*csr[:4], grad, torch.tensor([ours.LR]), *state, csr.num_minibatches),
        *(False, 0.0, -0.5, ours.L1, ours.L2),
        num_sparsecores_per_device=CORES,
    )


def csr_state(table: torch.Tensor, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Returns the table and its optimizer slots, in the memory layout that FTRL gives them."""
    return [table.detach(), *optimizer.state[table].values()]


def csr(settings: Settings) -> list[Row]:
    """On pooled with 4 cores: the in-place CSR FTRL op, FTRL's fused update and packing, in ms."""
    workload = POOLED.scaled(bags=settings.batch_scale)
    batches = workload.batches(settings.device)
    table, optimizer = ours.ftrl_model(workload, settings.device)
    packed = [pack(workload, batch) for batch in batches]
    sharded = ours.make_table(workload, settings.device).weight.detach()
    sharded.copy_(tsg.sparsecore.shard_table(table.weight.detach(), 1, CORES)[0])
    state = csr_state(sharded, tsg.optim.FTRL([sharded]))
    grads = [
        torch.autograd.grad(table(*batch[:2]), table.weight, batch.grad)[0] for batch in batches
    ]

    def fused(index: int) -> None:
        table.weight.grad = grads[index]
        optimizer.step()

    contenders = {
        "fused update": fused,
        "CSR op": lambda i: csr_update(tsg, packed[i], batches[i].grad, state),
        "convert_to_csr": lambda i: pack(workload, batches[i]),
    }
    for index in range(3):
        fused(index)
        contenders["CSR op"](index)
    difference = (
        tsg.sparsecore.unshard_table(state[0][None], workload.rows, CORES) - table.weight.detach()
    )
    times = race(contenders, settings.device)
    ratios = {
        "CSR op / fused": times["CSR op"] / times["fused update"],
        "convert / CSR op": times["convert_to_csr"] / times["CSR op"],
    }
    return [{**times, **ratios, "largest difference": float(difference.abs_().max())}]


def _scripted(model: torch.nn.Module) -> tuple[Any, int]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.*")
        scripted, file = torch.jit.script(model), io.BytesIO()
        torch.jit.save(scripted, file)
    return scripted, file.tell()


def _call(model: Any, inputs: list[torch.Tensor], index: int) -> object:
    return model(inputs[index])


def compact(settings: Settings) -> list[Row]:
    """Scripted lookups in a hashed logistic regression, full and compacted, in ms."""
    if settings.click_log is None:
        return [{"needs": "--click-log"}]
    device = settings.device
    everything, labels = (each.to(device) for each in click_ids(settings.click_log, 2**20))
    table = tsg.nn.EmbeddingBag.from_pretrained(
        torch.zeros(2**20, 1, device=device), freeze=False, mode="sum", fused=True
    )
    optimizer = tsg.optim.FTRL(table.parameters(), lr=0.1, l1=1, l2=1)
    criterion, cut = torch.nn.BCEWithLogitsLoss(reduction="sum"), len(labels) * 4 // 5
    for ids, clicked in zip(everything[:cut].split(256), labels[:cut].split(256), strict=True):
        criterion(table(ids)[:, 0], clicked).backward()
        optimizer.step()
        optimizer.zero_grad()
    (full, full_bytes), (small, small_bytes) = _scripted(table), _scripted(tsg.nn.compact(table))
    rows: list[Row] = []
    assert torch.equal(full(everything), small(everything))
    for batch in (256, 4096):
        inputs = [everything.roll(i * batch, 0)[:batch].clone() for i in range(8)]
        with torch.no_grad():
            times = race(
                {"full": partial(_call, full, inputs), "compact": partial(_call, small, inputs)},
                device,
            )
        row: Row = {"batch": batch, **times, "compact / full": times["compact"] / times["full"]}
        rows.append(
            row
            | {
                "non-zero rows": int(table.weight.count_nonzero()),
                "times smaller": full_bytes / small_bytes,
            }
        )
    return rows
