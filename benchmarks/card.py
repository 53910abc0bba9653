"""What matters on a GPU: the step with and without its wait, and its share of the bandwidth."""

import models
import ours
import peers
import torch
from timing import Contender, Row, Settings, fastest, race
from workloads import BATCHES, LARGE, Batch, Workload

import torch_sparsegrad as tsg


def _as_graphs(step: Contender) -> Contender:
    graphs, stream = [torch.cuda.CUDAGraph() for _ in range(BATCHES)], torch.cuda.Stream()
    torch.cuda.synchronize()
    with tsg.deferred_errors():
        with torch.cuda.stream(stream):
            step(0)
        for index, graph in enumerate(graphs):
            with torch.cuda.graph(graph, stream=stream):
                step(index)
    return lambda index: graphs[index].replay()


def _unavoidable_bytes(width: int, rows: Batch) -> int:
    """Each distinct row is read for the lookup, then read and written with its sum of squares."""
    return len(rows.ids.unique()) * (3 * 4 * width + 8) + 2 * (rows.ids.nbytes + rows.grad.nbytes)


def _row(model: torch.nn.Module, tables: list[Workload], own: list[Batch], one: list[Batch]) -> Row:
    """`one` has the same batches as `own`, for one table of all the rows."""
    device = own[0].ids.device
    step = ours.training_step(*models.rowwise(model), own)
    whole = Workload("", sum(t.rows for t in tables), tables[0].width, 0, 0, False, tables[0].mode)
    padded = [batch._replace(grad=peers.pad_for_fbgemm(batch.grad)) for batch in own]
    contenders = {"ours": step, "PyTorch": peers.torch_step("RowwiseAdagrad", whole, one)}
    if fbgemm := peers.fbgemm_tables(tables, "EXACT_ROWWISE_ADAGRAD", device):
        contenders["FBGEMM"] = peers.fbgemm_step(fbgemm, padded)
    if device.type == "cuda":
        contenders["graph"] = _as_graphs(step)
    times = race(contenders, str(device))
    with tsg.deferred_errors():
        times |= race({"deferred": step}, str(device))
    best = fastest(times, "ours", "deferred", "graph")
    row: Row = {**times, "GB/s": _unavoidable_bytes(whole.width, one[0]) / best / 1e6}
    row |= {
        f"{peer} / ours": times[peer] / times["ours"]
        for peer in ("PyTorch", "FBGEMM")
        if peer in times
    }
    if device.type == "cuda":
        row["share of bandwidth"] = float(row["GB/s"]) * 1e9 / ours.bandwidth(device)
    return row


def card(settings: Settings) -> list[Row]:
    """A row-wise Adagrad step in ms. The bandwidth is that of our fastest form."""
    rows: list[Row] = []
    for model in models.chosen(settings):
        stack, batches = model.stack(settings.device), model.batches(settings.device)
        rows.append({"workload": model.name, **_row(stack, model.tables(), *batches)})
    for workload in settings.workloads(*LARGE):
        table, own = ours.make_table(workload, settings.device), workload.batches(settings.device)
        rows.append({"workload": workload.name, **_row(table, [workload], own, own)})
    return rows
