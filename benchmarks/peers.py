"""Implements the same work in stock PyTorch, TensorFlow and FBGEMM, each in its best form."""

import functools
import importlib
import os
import sys
from typing import Any

import torch
from ours import INITIAL_ACCUMULATOR, L1, L2, L21, LR, training_step
from timing import Contender
from workloads import Batch, Workload


@functools.cache
def optional(module: str) -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        loaded = importlib.import_module(module)
    except ImportError:
        print(f"{module} is not installed, so it is left out", file=sys.stderr)
        return None
    if module == "tensorflow":
        loaded.config.threading.set_intra_op_parallelism_threads(torch.get_num_threads())
        loaded.config.threading.set_inter_op_parallelism_threads(torch.get_num_threads())
    return loaded


def torch_table(workload: Workload, device: Any) -> torch.nn.EmbeddingBag:
    return torch.nn.EmbeddingBag(
        workload.rows,
        workload.width,
        mode=workload.mode,
        sparse=True,
        include_last_offset=True,
        device=device,
        dtype=workload.dtype,
    )


def torch_ftrl_step(workload: Workload, batches: list[Batch], l21: float = 0) -> Contender:
    table = torch_table(workload, batches[0].ids.device)
    weight = table.weight.detach()
    accumulator = torch.full_like(weight, INITIAL_ACCUMULATOR, dtype=torch.float32)
    linear = torch.zeros_like(accumulator)

    def step(index: int) -> None:
        ids, offsets, grad = batches[index]
        table(ids, offsets).backward(grad)
        assert table.weight.grad is not None
        summed, table.weight.grad = table.weight.grad.coalesce(), None
        rows, g = summed.indices()[0], summed.values().float()
        n, z = accumulator.index_select(0, rows), linear.index_select(0, rows)
        old_root = n.sqrt()
        root = n.addcmul_(g, g).sqrt()
        z.add_(g).addcmul_(old_root.sub_(root), weight.index_select(0, rows), value=1 / LR)
        w = z.clamp(-L1, L1).sub_(z)
        if l21:
            w.mul_((1 - l21 * workload.width**0.5 / w.norm(dim=1, keepdim=True)).clamp_(min=0))
        w.div_(root.div_(LR).add_(2 * L2))
        accumulator.index_copy_(0, rows, n)
        linear.index_copy_(0, rows, z)
        weight.index_copy_(0, rows, w.to(weight.dtype))

    return step


class _RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, table: torch.nn.EmbeddingBag) -> None:
        super().__init__(table.parameters(), {})
        self.weight = table.weight
        self.sums = torch.zeros(len(table.weight), device=table.weight.device)

    def step(self, closure: Any = None) -> Any:
        assert self.weight.grad is not None
        summed = self.weight.grad.coalesce()
        rows, g = summed.indices()[0], summed.values()
        sums = self.sums.index_select(0, rows).add_(g.square().mean(1))
        self.sums.index_copy_(0, rows, sums)
        rates = sums.sqrt_().add_(1e-8).reciprocal_().mul_(-LR)
        self.weight.detach().index_add_(0, rows, g.mul_(rates[:, None]))


def torch_step(rule: str, workload: Workload, batches: list[Batch]) -> Contender:
    """Returns stock PyTorch's step, which uses torch's own optimizer if the rule has one."""
    if rule == "FTRL with l21":
        return torch_ftrl_step(workload, batches, L21)
    table = torch_table(workload, batches[0].ids.device)
    if rule == "RowwiseAdagrad":
        return training_step(table, _RowwiseAdagrad(table), batches)
    return training_step(table, getattr(torch.optim, rule)(table.parameters(), LR), batches)


def _tensorflow_batches(tf: Any, batches: list[Batch]) -> list[tuple[Any, Any, Any]]:
    return [
        (
            tf.constant(ids.numpy()),
            tf.constant(torch.repeat_interleave(offsets.diff()).int().numpy()),
            tf.cast(grad.float().numpy(), str(grad.dtype).removeprefix("torch.")),
        )
        for ids, offsets, grad in batches
    ]


def _traced(tf: Any, function: Any, inputs: list[tuple[Any, Any, Any]]) -> Contender:
    specs = [tf.TensorSpec([None, *each.shape[1:]], each.dtype) for each in inputs[0]]
    traced = tf.function(function, input_signature=specs, autograph=False).get_concrete_function()
    return lambda index: traced(*inputs[index])


def tensorflow_ftrl_step(tf: Any, workload: Workload, batches: list[Batch]) -> Contender:
    inputs = _tensorflow_batches(tf, batches)
    shape, dtype = (workload.rows, workload.width), inputs[0][2].dtype
    # Reading a variable that is updated sparsely would copy all of it, so the lookup reads a second
    # variable of the same shape.
    twin, weight = (tf.Variable(tf.random.normal(shape, dtype=dtype)) for _ in range(2))
    accumulator = tf.Variable(tf.fill(shape, tf.cast(INITIAL_ACCUMULATOR, dtype)))
    linear = tf.Variable(tf.zeros(shape, dtype))
    name = f"SparseSegment{workload.mode.title()}"
    settings = {"lr": LR, "l1": L1, "l2": L2, "lr_power": -0.5}

    def step(ids: Any, segments: Any, grad: Any) -> Any:
        out = getattr(tf.raw_ops, name)(data=twin, indices=ids, segment_ids=segments)
        # In real training the gradient depends on the output, so the two must not overlap.
        with tf.control_dependencies([out]):
            values, rows = getattr(tf.raw_ops, f"{name}GradV2")(
                grad=grad, indices=ids, segment_ids=segments, dense_output_dim0=workload.rows
            )
        tf.raw_ops.ResourceSparseApplyFtrl(
            var=weight.handle,
            accum=accumulator.handle,
            linear=linear.handle,
            grad=values,
            indices=rows,
            **{key: tf.constant(value, dtype) for key, value in settings.items()},
        )
        return out

    return _traced(tf, step, inputs)


def tensorflow_mean_grad_v2(tf: Any, workload: Workload, batches: list[Batch]) -> Contender:
    def gradient(ids: Any, segments: Any, grad: Any) -> Any:
        return tf.raw_ops.SparseSegmentMeanGradV2(
            grad=grad, indices=ids, segment_ids=segments, dense_output_dim0=workload.rows
        )

    return _traced(tf, gradient, _tensorflow_batches(tf, batches))


def fbgemm_tables(tables: list[Workload], rule: str = "EXACT_ADAGRAD", device: Any = "cpu") -> Any:
    """Returns FBGEMM's fused, table-batched module.

    Returns None if FBGEMM is not installed for this device, or the tables are not float32.
    """
    fbgemm = optional("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    if fbgemm is None or tables[0].dtype != torch.float32:
        return None
    place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    if torch.device(device).type == "cuda":
        if optional("fbgemm_gpu").__variant__ == "cpu":
            print("FBGEMM for CUDA is not installed, so it is left out", file=sys.stderr)
            return None
        place = fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA
    return fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.width + -table.width % 4, *place) for table in tables],
        optimizer=fbgemm.OptimType[rule],
        learning_rate=LR,
        pooling_mode=fbgemm.PoolingMode[tables[0].mode.upper()],
    )


def pad_for_fbgemm(grad: torch.Tensor) -> torch.Tensor:
    """Pads the width to a multiple of 4, as FBGEMM requires. Its users pay for that padding too."""
    return torch.nn.functional.pad(grad, (0, -grad.shape[1] % 4))


def fbgemm_step(tables: Any, batches: list[Batch]) -> Contender:
    """Returns FBGEMM's step. It needs no optimizer, because the backward pass does the update."""
    return lambda index: tables(*batches[index][:2]).backward(batches[index].grad)
