#!/usr/bin/env python
"""Write reference trajectories for the sparse optimizers.

    python make_optimizers.py --seed 0 --out FOLDER

Needs torch and fbgemm_gpu. `sgd`, `sparse_adam` and `rowwise_adagrad` are run in those libraries.
The other kinds follow their formulas in float64, with the state rounded to float32 after each step.
"""

import argparse
import os
import zlib
from types import SimpleNamespace as NS

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation

F32, F64 = np.float32, np.float64
V, K, T = 7, 6, 4
WIDTHS = (1, 3, 16, 40)
NO_CLIP = dict(clip_min=-np.inf, clip_max=np.inf)
CLIP = dict(clip_min=-0.4, clip_max=0.25)
STATE_NAMES = dict(
    sgd=(),
    sparse_adam=("exp_avg", "exp_avg_sq"),
    rowwise_adagrad=("accumulator",),
    sc_sgd=(),
    sc_adagrad=("accumulator",),
    sc_adagrad_momentum=("accumulator", "momenta"),
    sc_adam=("momenta", "velocity"),
    group_ftrl=("accumulator", "linear"),
)


# A runner takes the inputs `x` and the settings `h`, and yields [table, *states] after each step.
def run_torch(x, make_optimizer, state_names):
    table = torch.nn.Parameter(torch.tensor(x.state[0]))
    optimizer = make_optimizer([table])
    for lr, indices, grad in zip(x.lr, x.indices, x.grad, strict=True):
        optimizer.param_groups[0]["lr"] = float(lr)
        table.grad = torch.sparse_coo_tensor(
            indices[None], grad, table.shape, check_invariants=True
        )
        optimizer.step()
        yield [
            t.detach().numpy().copy()
            for t in (table, *(optimizer.state[table][n] for n in state_names))
        ]


def run_sgd(x, h):
    return run_torch(x, torch.optim.SGD, ())


def run_sparse_adam(x, h):
    def make_optimizer(params):
        return torch.optim.SparseAdam(params, betas=(h.beta1, h.beta2), eps=h.epsilon)

    return run_torch(x, make_optimizer, STATE_NAMES["sparse_adam"])


def run_rowwise_adagrad(x, h):
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*x.state[0].shape, EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        eps=h.epsilon,
        stochastic_rounding=False,
        device="cpu",
    )
    live = [module.split_embedding_weights()[0], module.split_optimizer_states()[0][0]]
    for tensor, start in zip(live, x.state, strict=True):
        tensor.copy_(torch.tensor(start))
    for lr, indices, grad in zip(x.lr, x.indices, x.grad, strict=True):
        module.set_learning_rate(float(lr))
        one_id_a_bag = torch.arange(K + 1)
        module(torch.tensor(indices), one_id_a_bag).backward(torch.tensor(grad))
        yield [t.numpy().copy() for t in live]


def derived(rule):
    """Make a runner from a rule that maps the present rows to their new values."""

    def run(x, h):
        state = x.state
        for lr, indices, grad in zip(x.lr, x.indices, x.grad, strict=True):
            rows, where = np.unique(indices, return_inverse=True)
            g = np.zeros((len(rows), grad.shape[1]))
            np.add.at(g, where, grad.astype(F64))
            with np.errstate(invalid="ignore"):
                w, *rest = rule(h, float(lr), g, *(s[rows].astype(F64) for s in state))
            state = [s.copy() for s in state]
            for s, new in zip(state, (np.clip(w, h.clip_min, h.clip_max), *rest), strict=True):
                s[rows] = new
            yield state

    return run


@derived
def run_sc_sgd(h, lr, g, w):
    return (w - lr * g,)


@derived
def run_sc_adagrad(h, lr, g, w, a):
    a = a + g**2
    return w - lr * g / np.sqrt(a), a


@derived
def run_sc_adagrad_momentum(h, lr, g, w, a, m):
    a = a + g**2 if h.beta2 == 1 else h.beta2 * a + (1 - h.beta2) * g**2
    s = g * (a + h.epsilon) ** (-1 / h.exponent)
    m = h.beta1 * m + s
    return w - lr * (h.beta1 * m + s if h.use_nesterov else m), a, m


@derived
def run_sc_adam(h, lr, g, w, m, v):
    m = h.beta1 * m + (1 - h.beta1) * g
    v = h.beta2 * v + (1 - h.beta2) * g**2
    root = np.sqrt(v + h.epsilon**2) if h.use_sum_inside_sqrt else np.sqrt(v) + h.epsilon
    return w - lr * m / root, m, v


def group_terms(h, lr, z):
    """Return the L1 threshold, the L1-shrunk rows, their norms and the group threshold."""
    scale = lr if h.multiply_linear_by_lr else 1
    u = np.clip(z, -scale * h.l1, scale * h.l1) - z
    return (
        scale * h.l1,
        u,
        np.linalg.norm(u, axis=-1, keepdims=True),
        scale * h.l21 * np.sqrt(z.shape[-1]),
    )


@derived
def run_group_ftrl(h, lr, g, w, a, z):
    new_a = a + g**2
    p = new_a**-h.lr_power
    change, q = g - (p - a**-h.lr_power) * w / lr, (p + h.beta) / lr + 2 * h.l2
    if h.multiply_linear_by_lr:
        change, q = lr * change, lr * q
    z = z + change
    _, u, norm, limit = group_terms(h, lr, z)
    alive = norm > limit
    return np.where(alive, (1 - limit / np.where(alive, norm, 1)) * u / q, 0), new_a, z


def is_telling(x, h, linear, mixed):
    """No zero may depend on rounding. If `mixed`, rows must also die, and come back."""
    alive = [[] for _ in range(V)]
    for t, indices in enumerate(x.indices):
        for row in np.unique(indices):
            z = linear[t + 1, row].astype(F64)
            threshold, _, (norm,), limit = group_terms(h, float(x.lr[t]), z)
            if (
                np.any(abs(abs(z) - threshold) < 1e-3 * threshold)
                or abs(norm - limit) < 1e-2 * limit
            ):
                return False
            alive[row].append("1" if norm > limit else "0")
    histories = ["".join(a) for a in alive]
    return not mixed or all(
        any(change in history for history in histories) for change in ("01", "10")
    )


RUNNERS = dict(
    sgd=run_sgd,
    sparse_adam=run_sparse_adam,
    rowwise_adagrad=run_rowwise_adagrad,
    sc_sgd=run_sc_sgd,
    sc_adagrad=run_sc_adagrad,
    sc_adagrad_momentum=run_sc_adagrad_momentum,
    sc_adam=run_sc_adam,
    group_ftrl=run_group_ftrl,
)


def draw_inputs(rng, kind, width, warm, initial_accumulator, zero_grad):
    # Each step has an id that occurs once and one that occurs twice: their gradients can be zero,
    # or cancel.
    indices = np.empty((T, K), np.int64)
    for step in indices:
        twice, once, *others = rng.permutation(V - 1)
        step[:] = [twice, once, *rng.choice(others, K - 3), twice]
    grad = rng.normal(size=(T, K, width)).astype(F32)
    if zero_grad:
        grad[::2, 1] = 0
        grad[1::2, -1] = -grad[1::2, 0]
    state = [rng.normal(size=(V, width)) * 0.5]
    for name in STATE_NAMES[kind]:
        shape = (V,) if kind == "rowwise_adagrad" else (V, width)
        if not warm:
            state.append(np.full(shape, initial_accumulator if name == "accumulator" else 0))
        elif name in ("accumulator", "velocity"):
            state.append(rng.uniform(0.1, 1, shape))
        else:
            state.append(rng.normal(size=shape) * 0.3)
    lr = rng.uniform(0.8, 1.2) * np.array([0.3, 0.2, 0.35, 0.1])
    return NS(lr=lr.astype(F32), indices=indices, grad=grad, state=[s.astype(F32) for s in state])


def make_book(seed):
    book = {}

    def case(kind, tag, width, warm=False, a0=0.0, zero_grad=False, mixed=True, **settings):
        name = f"{kind}_{tag}_d{width}"
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        stored = {k: v if isinstance(v, bool) else F32(v) for k, v in settings.items()}
        h = NS(**{k: v if isinstance(v, bool) else float(v) for k, v in stored.items()})
        for _ in range(10000):
            x = draw_inputs(rng, kind, width, warm, a0, zero_grad)
            trace = [np.stack(s) for s in zip(x.state, *RUNNERS[kind](x, h), strict=True)]
            if kind != "group_ftrl" or is_telling(x, h, trace[2], mixed):
                break
        else:
            raise RuntimeError(f"{name}: no usable draw")
        fields = dict(kind=kind, lr=x.lr, indices=x.indices, grad=x.grad, **stored)
        fields.update(zip(("table", *STATE_NAMES[kind]), trace, strict=True))
        book.update({f"{name}/{k}": np.asarray(v) for k, v in fields.items()})

    adam = dict(beta1=0.9, beta2=0.999, epsilon=1e-8)
    odd_adam = dict(beta1=0.6, beta2=0.8, epsilon=0.3)
    momentum = dict(use_nesterov=False, exponent=2, beta1=0.9, beta2=1, epsilon=1e-10, **NO_CLIP)
    ftrl = dict(l1=0, l2=0, l21=1, beta=0, lr_power=-0.5, multiply_linear_by_lr=False, **NO_CLIP)
    for width in WIDTHS:
        case("sgd", "plain", width)
        case("sparse_adam", "defaults", width, **adam)
        case("sc_sgd", "clip", width, **CLIP)
        case("sc_adagrad", "defaults", width, a0=0.1, **NO_CLIP)
        case("sc_adagrad_momentum", "defaults", width, **momentum)
        case(
            "sc_adam",
            "defaults",
            width,
            use_sum_inside_sqrt=True,
            **adam | dict(epsilon=1e-7),
            **NO_CLIP,
        )
        case("group_ftrl", "l21", width, a0=0.1, **ftrl | dict(l21=1.5))
        case("group_ftrl", "l1_l2_l21", width, a0=0.1, **ftrl | dict(l1=0.5, l2=0.3))
    for width in (4, 16, 40):
        case("rowwise_adagrad", "defaults", width, epsilon=1e-8)
    case("rowwise_adagrad", "warm", 16, warm=True, epsilon=0.3)
    case("rowwise_adagrad", "zero_grad", 4, zero_grad=True, epsilon=1e-8)
    case("sparse_adam", "settings", 16, **odd_adam)
    case("sparse_adam", "zero_grad", 3, zero_grad=True, **odd_adam)
    case("sc_sgd", "plain", 3, **NO_CLIP)
    case("sc_sgd", "zero_grad_is_clipped", 3, zero_grad=True, clip_min=0.1, clip_max=0.2)
    case("sc_adagrad", "warm_clip", 16, warm=True, **CLIP)
    case("sc_adagrad", "zero_grad", 3, warm=True, zero_grad=True, **CLIP)
    case("sc_adagrad", "zero_over_zero_is_nan", 3, zero_grad=True, **NO_CLIP)
    for tag, width, changes in (
        ("nesterov", 16, dict(use_nesterov=True)),
        ("decay", 3, dict(beta2=0.8, epsilon=0.3)),
        ("exponent", 3, dict(exponent=3, epsilon=0.01)),
        ("everything", 16, dict(use_nesterov=True, exponent=1.5, **odd_adam, **CLIP)),
    ):
        case("sc_adagrad_momentum", tag, width, warm=True, **momentum | changes)
    case("sc_adagrad_momentum", "zero_grad", 3, zero_grad=True, **momentum)
    for tag, inside in (("inside", True), ("outside", False)):
        case(
            "sc_adam", f"{tag}_clip", 16, warm=True, use_sum_inside_sqrt=inside, **odd_adam, **CLIP
        )
        case(
            "sc_adam",
            f"{tag}_zero_grad",
            3,
            zero_grad=True,
            use_sum_inside_sqrt=inside,
            **odd_adam,
            **NO_CLIP,
        )
    for tag, width, changes in (
        ("power", 3, dict(l1=0.2, lr_power=-0.7)),
        ("beta", 16, dict(l21=1.5, beta=0.7)),
        ("mul", 16, dict(l1=0.5, l2=0.3, beta=0.7, multiply_linear_by_lr=True)),
        ("clip", 3, dict(l1=0.2, clip_min=-0.05, clip_max=0.03)),
    ):
        case("group_ftrl", tag, width, warm=True, **ftrl | changes)
    case("group_ftrl", "zero_grad", 3, a0=0.1, zero_grad=True, **ftrl)
    case(
        "group_ftrl", "no_l21", 3, a0=0.1, zero_grad=True, mixed=False, **ftrl | dict(l1=0.5, l21=0)
    )
    case("group_ftrl", "all_rows_die", 3, a0=0.1, mixed=False, **ftrl | dict(l21=100))
    return book


def main():
    ap = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    ap.add_argument("--seed", type=int, default=0)
    ap.add_argument("--out", required=True)
    args = ap.parse_args()
    torch.set_num_threads(1)
    book = make_book(args.seed)
    os.makedirs(args.out, exist_ok=True)
    path = os.path.join(args.out, "optimizers.npz")
    np.savez_compressed(path, **book)
    print(f"{path}: {len({k.split('/')[0] for k in book})} cases, {os.path.getsize(path)} bytes")


if __name__ == "__main__":
    main()
