"""Calls of the SparseCore ops, against a plain Python implementation of their layout."""

import reference
import torch
from reference import Entries

from .sample import MODES, maker
from .updates import draw_settings, draw_state

ARRAYS = ("row_pointers", "sorted_sample_ids", "sorted_token_ids", "sorted_gains")
MINIBATCHES, CORES = "num_minibatches_per_physical_sparse_core", "num_sparsecores_per_device"


def _draw_feature(draw, rows, cores):
    offsets = draw.splits(multiple_of=cores)
    ids = draw.ids(rows, int(offsets[-1]))
    return ids, offsets, draw.positive(len(ids), dtype=torch.float32) if draw.flag() else None


def _draw_cuts(draw):
    return sorted({draw.between(1, 63) for _ in range(draw.pick([0, 0, 1, 3]))})


def _as_tensors(arrays):
    types = (torch.int32, torch.int32, torch.int32, torch.float32)
    return [torch.tensor(array, dtype=dtype) for array, dtype in zip(arrays, types, strict=True)]


@maker("convert_to_csr")
def _(draw, sample):
    replicas, cores, cuts = draw.between(1, 5), draw.between(1, 3), _draw_cuts(draw)
    sizes = [draw.pick([draw.rows(), 10**9 // 3]) for _ in range(draw.between(1, 3))]
    combiners = [draw.pick(MODES) for _ in sizes]
    owners = [draw.between(0, len(sizes) - 1) for _ in range(draw.between(1, 3))]
    features = [(t, *_draw_feature(draw, sizes[t], cores)) for t in owners]
    _, ids, offsets, weights = map(list, zip(*features, strict=True))
    sample.given(
        lambda: _as_tensors(reference.pack_csr(features, sizes, combiners, replicas, cores, cuts)),
        ids=ids,
        offsets=offsets,
        weights=weights,
        feature_tables=owners,
        table_rows=sizes,
        combiners=combiners,
        num_replicas=replicas,
        num_sparsecores_per_device=cores,
        bucket_cuts=cuts,
    )
    sample.spoil_ids(draw, "ids", sizes[owners[-1]]).spoil_offsets(draw, "offsets")
    sample.spoil("bucket_cuts", lambda _: [5, 5], r"bucket_cuts\[1\] = 5")
    sample.spoil("table_rows", lambda rows: [2**47] * len(rows), "limit")
    if cores > 1:
        sample.spoil("offsets", lambda t: torch.cat([t, t[-1:]]), "multiple of")
    return sample.spoil_value("num_replicas", 0, 2**40).spoil_value(CORES, -1, 2**40)


def _draw_packed(draw, replicas=1):
    """Returns one replica's arguments, its entries by sharded row, and the rows per replica."""
    rows, cores, cuts = draw.rows(), draw.between(1, 3), _draw_cuts(draw)
    ids, offsets, weights = _draw_feature(draw, rows, cores)
    arrays = _as_tensors(
        reference.pack_csr([(0, ids, offsets, weights)], [rows], ["sum"], replicas, cores, cuts)
    )
    shards = replicas * cores
    per_core = -(-rows // (8 * shards)) * 8
    entries = Entries.of_bags(
        ids % shards * per_core + ids // shards, offsets, weights, "sum", True
    )
    # A buffer may be longer than its contents, and the op must ignore the excess.
    spare = draw.pick([0, 5])
    arguments = {
        n: draw.strided(torch.cat([a, a.new_full((spare,), -9)]))
        for n, a in zip(ARRAYS, arrays, strict=True)
    }
    return arguments | {MINIBATCHES: len(cuts) + 1, CORES: cores}, entries, cores * per_core


def _spoil_packed(draw, sample, entries, table_rows):
    cores, tokens = sample.arguments[CORES], sample.arguments["sorted_token_ids"]
    used = ((tokens >= 0) & (tokens < 2**31 - 1)).nonzero()[:, 0].tolist()
    sample.spoil_ids(draw, "sorted_token_ids", table_rows // cores, used)
    sample.spoil_ids(draw, "sorted_sample_ids", entries.num_bags // cores, used)
    for value in (-1, 2**31 - 1):
        at = draw.between(0, 7)
        sample.spoil_element("row_pointers", at, value, rf"row_pointers\[{at}\] = {value}")
    if used:
        sample.spoil("sorted_gains", lambda gains: gains[: used[-1]], "is past the")
    sample.spoil("row_pointers", lambda pointers: pointers[:7], "row_pointers has 7")
    return (
        sample.spoil_type("sorted_gains")
        .spoil_value(CORES, 0, 2**40)
        .spoil_value(MINIBATCHES, 0, 2**40)
    )


@maker("sparse_dense_matmul_with_csr_input")
def _(draw, sample):
    packed, entries, table_rows = _draw_packed(draw)
    table = draw.values(table_rows, draw.width)
    sample.given(
        lambda: entries.lookup(table), **packed, embedding_table=table, input_size=entries.num_bags
    )
    sample.has_float32_steps, sample.slack = True, 1 + len(entries.ids) / 20
    sample.spoil_type("embedding_table").spoil_value("input_size", -1, 2**62)
    return _spoil_packed(draw, sample, entries, table_rows)


@maker("_csr_to_bags")
def _(draw, sample):
    replicas = draw.between(1, 4)
    packed, entries, table_rows = _draw_packed(draw, replicas)
    total = replicas * table_rows

    def expected():
        keys, inverse = (entries.bags * total + entries.ids).unique(return_inverse=True)
        gains = entries.gains.new_zeros(len(keys)).index_add(0, inverse, entries.gains)
        return (
            keys % total,
            torch.searchsorted(keys // total, torch.arange(entries.num_bags + 1)),
            gains,
        )

    # Minibatches change the order of the ids within a sample, so sort them before comparing.
    def run():
        ids, offsets, gains = sample.op(**sample.arguments)
        order = (torch.repeat_interleave(offsets.diff()) * total + ids).argsort()
        return [ids[order], offsets, gains[order]]

    sample.given(
        expected,
        **packed,
        input_size=entries.num_bags,
        table_rows=table_rows,
        num_replicas=replicas,
    )
    sample.run = run
    return _spoil_packed(draw, sample.spoil_value("num_replicas", 0), entries, table_rows)


# For each rule: TensorFlow's names for its slots, and a map from TensorFlow's names for its
# settings, in argument order, to ours.
UPDATES = {
    "sgd": ((), {}),
    "adagrad": (("accumulator",), {}),
    "adam": (
        ("momenta", "velocity"),
        {
            "use_sum_inside_sqrt": "use_sum_inside_sqrt",
            "beta1": "beta1",
            "beta2": "beta2",
            "epsilon": "eps",
        },
    ),
    "ftrl": (
        ("accumulator", "linear"),
        {
            "multiply_linear_by_learning_rate": "multiply_linear_by_lr",
            "beta": "beta",
            "learning_rate_power": "lr_power",
            "l1_regularization_strength": "l1",
            "l2_regularization_strength": "l2",
        },
    ),
}
CLIP = ("clip_weight_min", "clip_weight_max")


def _draw_update(draw, rule, table_rows, entries):
    """Returns the state, the rule's own settings, the common arguments, and the reference."""
    state, drawn = draw_state(draw, rule, (table_rows, draw.width)), draw_settings(draw, rule)
    kept = {"lr", "betas", *CLIP, *UPDATES[rule][1].values()}
    settings = {name: value for name, value in drawn.items() if name in kept}
    drawn |= dict(zip(("beta1", "beta2"), drawn.get("betas", ()), strict=False))
    grad = draw.values(entries.num_bags, draw.width)
    common = {name: drawn[name] for name in CLIP} | {
        "activation_gradients": grad,
        "learning_rate": torch.tensor([drawn["lr"]], dtype=torch.float64),
    }

    def expected():
        formula = getattr(reference, rule)
        return reference.update_rows(formula, state, *entries.row_gradient(grad), **settings)

    return (
        state,
        {theirs: drawn[ours] for theirs, ours in UPDATES[rule][1].items()},
        common,
        expected,
    )


def _spoil_update(sample, entries):
    sample.has_float32_steps, sample.slack = True, 20 + len(entries.ids)
    sample.spoil("learning_rate", lambda lr: -lr, "learning_rate is -")
    sample.spoil_length("learning_rate").spoil_value("clip_weight_min", float("inf"))
    return sample.spoil_type("embedding_table", "activation_gradients")


@maker(
    *(f"sparse_dense_matmul_grad_with_{r}_and_csr_input{end}" for r in UPDATES for end in ("", "_"))
)
def _(draw, sample):
    rule = sample.name.split("_")[5]
    packed, entries, table_rows = _draw_packed(draw)
    state, settings, common, expected = _draw_update(draw, rule, table_rows, entries)
    names = ("embedding_table", *UPDATES[rule][0])
    sample.given(expected, **packed, **dict(zip(names, state, strict=True)), **common, **settings)
    if sample.name.endswith("_"):
        sample.written = names
        sample.spoil_writes(*names)
    for name, value in settings.items():
        if not isinstance(value, bool):
            bad = 0.5 if name == "learning_rate_power" else -2
            sample.spoil(name, lambda _, bad=bad: bad, f"{name} is {bad}")
    sample.spoil_length(*names[1:]).spoil_type(*names[1:])
    return _spoil_packed(draw, _spoil_update(sample, entries), entries, table_rows)


@maker("_csr_update_rows_")
def _(draw, sample):
    rule, table_rows = draw.pick(list(UPDATES)), draw.rows()
    rows = draw.ids(table_rows, int(draw.splits()[-1]))
    entries = Entries(torch.arange(len(rows)), rows, len(rows))
    state, settings, common, expected = _draw_update(draw, rule, table_rows, entries)
    sample.written = ("embedding_table", "states")
    sample.given(
        expected,
        rule=rule,
        rows=rows,
        embedding_table=state[0],
        states=state[1:],
        settings=list(map(float, settings.values())),
        table_name="",
        **common,
    )
    sample.spoil_value("rule", "rowwise_adagrad").spoil_ids(draw, "rows", table_rows)
    sample.spoil("settings", lambda numbers: [*numbers, 0.0], "settings has")
    return _spoil_update(sample, entries).spoil_length("rows")
