"""Calls of the ops behind a sharded lookup. One process plays the requester and every owner."""

import torch
from reference import Entries

from .csr import _draw_packed, _spoil_packed
from .features import signed
from .hash_index import scramble
from .lookup import _draw_features, as_lists, pack_bags, spoil_bags, spoil_layouts
from .sample import maker
from .stack import DrawnStack

ops = torch.ops.torch_sparsegrad
# These ops never reach a compiler. They read a hash index, or use handles, which cannot be copied
# or traced.
NOT_TRACED = {
    *("_make_plan", "_look_up", "_look_up a stack", "_resolved_grad", "_resolved_weights_grad"),
    *("_list_keys", "_replace_keys_", "_look_up_stored"),
    *("_number_keys", "_list_requests_", "_survey_tables", "_resolve_requests_"),
    *("_route_features", "_route_stack", "_route_csr", "_sample_digest"),
    *("_answer_queries_", "_resolve_queries"),
    *("_pool_answers", "_sum_queries", "_drop_unused_keys", "_routed_weights_grad"),
}


class Routed:
    """Unpacks a routing op's result. `table` is unsharded, so shard s is `table[s::shards]`."""

    def __init__(self, returned, table, shards, rank):
        self.route, self.shares, lengths, rooms, sizes = returned
        self.keys, self.table, self.shards = torch.cat(self.shares), table, shards
        self.queries = len(rooms[2])

        def owners(of_others, own):
            assert of_others[rank] == 0
            return torch.tensor([*range(shards), rank]).repeat_interleave(
                torch.tensor([*of_others, len(own)])
            )

        self.owners = owners(sizes[shards : 2 * shards], self.shares[1])
        ones = torch.ones(self.queries, dtype=torch.int64)
        self.query_of_key = torch.repeat_interleave(torch.cat(lengths).long() if lengths else ones)
        assert torch.equal(self.owners, owners(sizes[:shards], rooms[1])[self.query_of_key])

    def entries(self, keys=None):
        keys = self.keys if keys is None else keys
        ids = (keys.long() * self.shards + self.owners).where(keys >= 0, -1)
        return Entries(self.query_of_key, ids, self.queries)

    def answers(self):
        return self.entries().lookup(self.table).to(self.table.dtype)

    def gradient(self, sums):
        sums = torch.cat(sums)
        return self.entries().dense_gradient(sums, len(self.table)).to(sums.dtype)

    def both(self, grad):
        sums, overflows = ops._sum_queries(self.route, grad, 1.0)
        assert not overflows
        return [ops._pool_answers([self.route], [self.answers()]), self.gradient(sums)]


class DrawnFeatures:
    """Draws features to route.

    Long bags in large tables are pooled on the ranks that own the rows, if the dtype allows it.
    """

    def __init__(self, draw, weighted=False):
        self.sizes, _, self.features, lists = _draw_features(draw)
        self.owners, self.shards = lists["feature_tables"], draw.between(1, 5)
        if draw.size == "small" and not weighted and draw.flag():
            self.shards = draw.pick([self.shards, 33])  # for many shards, a GPU cuts longer pieces
            rows, length = 14 * self.shards, 3 * self.shards + 2
            self.sizes[self.owners[0]] = max(self.sizes[self.owners[0]], rows)
            self.features[0] |= {"ids": draw.ids(rows, 3, length), "offsets": None, "weights": None}
        self.place = self.shards, draw.between(0, self.shards - 1)
        for bags in self.features if weighted else ():
            bags["weights"] = draw.positive(*bags["ids"].shape)
        aligned = [rows + -rows % self.shards for rows in self.sizes]
        self.first_ids = [sum(aligned[:t]) for t in self.owners]
        self.table = draw.values(sum(aligned), draw.width)
        self.parts = [Entries.of_bags(**bags).num_bags for bags in self.features]
        self.grad = draw.values(sum(self.parts), draw.width)
        self.arguments = as_lists(self.features, self.owners) | {
            "like": self.table,
            "table_rows": self.sizes,
            "num_shards": self.shards,
            "rank": self.place[1],
            "may_pool": draw.dtype.itemsize >= 4,
        }

    def routed(self):
        return Routed(ops._route_features(**pack_bags(self.arguments)), self.table, *self.place)

    def entries(self, features=None):
        parts = [Entries.of_bags(**bags) for bags in features or self.features]
        whole = Entries(torch.empty(0), torch.empty(0), sum(self.parts))
        whole.bags = torch.cat([e.bags + sum(self.parts[:i]) for i, e in enumerate(parts)])
        whole.ids = torch.cat([e.ids + f for e, f in zip(parts, self.first_ids, strict=True)])
        whole.gains = torch.cat([each.gains for each in parts])
        return whole

    def slack(self):
        return 1 + len(self.entries().ids) / 10


def _both(entries, table, grad):
    return [entries.lookup(table), entries.dense_gradient(grad, len(table))]


def _call(sample):
    return sample.op(**sample.pack(sample.arguments))


@maker("_route_features")
def _(draw, sample):
    drawn = DrawnFeatures(draw)
    sample.given(lambda: _both(drawn.entries(), drawn.table, drawn.grad), **drawn.arguments)
    sample.run = lambda: Routed(_call(sample), drawn.table, *drawn.place).both(drawn.grad)
    sample.slack = drawn.slack()
    spoil_layouts(sample).spoil_value("num_shards", 0, 2**40).spoil_type("like")
    sample.spoil_value("rank", -1, drawn.shards)
    return spoil_bags(draw, sample, drawn.features[-1], drawn.sizes[drawn.owners[-1]])


@maker("_route_stack")
def _(draw, sample):
    stack, shards = DrawnStack(draw), draw.between(1, 4)
    tables, grad = stack.matrices(), draw.values(stack.batch, stack.columns)
    rank, may_pool = draw.between(0, shards - 1), draw.dtype.itemsize >= 4

    def expected():
        rows = (stack.row_gradient(grad, matrix) for matrix in range(len(tables)))
        return stack.lookup(tables), [
            values.new_zeros(table.shape).index_add(0, ids, values)
            for table, (values, ids) in zip(tables, rows, strict=True)
        ]

    def pack(given):
        shared = {"ids": given["ids"], "may_pool": may_pool, "ranks": rank}
        shared["num_shards"] = given["num_shards"]
        lists = {name: [value] * len(tables) for name, value in shared.items()}
        plan = ops._make_plan(**stack.plan())
        return given | lists | {"plan": plan, "num_rows": list(map(len, tables))}

    def run():
        handles, *joined = _call(sample)
        routed = []
        for i, table in enumerate(tables):
            counts = (len(each) // len(tables) for each in joined)
            own = (each[i * n : (i + 1) * n] for each, n in zip(joined, counts, strict=True))
            routed.append(Routed((handles[i], *own), table, shards, rank))
        out = ops._pool_answers(handles, [each.answers() for each in routed])
        return [
            out,
            *(each.gradient(ops._sum_queries(each.route, grad, 1.0)[0]) for each in routed),
        ]

    sample.given(expected, likes=tables, num_shards=shards, **stack.input)
    sample.pack, sample.run = pack, run
    return stack.spoil(sample.spoil_value("num_shards", 0))


@maker("_route_csr")
def _(draw, sample):
    replicas = draw.between(1, 4)
    packed, entries, table_rows = _draw_packed(draw, replicas)
    table, grad = (draw.values(n, draw.width) for n in (replicas * table_rows, entries.num_bags))
    by_id = torch.arange(len(table)).view(replicas, -1).t().flatten()

    def expected():
        out, gradient = _both(entries, table, grad)
        return out, gradient[by_id]

    sizes = {"input_size": entries.num_bags, "table_rows": table_rows, "num_replicas": replicas}
    sample.given(
        expected, like=table, **packed, **sizes, rank=(rank := draw.between(0, replicas - 1))
    )
    sample.run = lambda: Routed(_call(sample), table[by_id], replicas, rank).both(grad)
    sample.has_float32_steps, sample.slack = True, 1 + len(entries.ids) / 20
    return _spoil_packed(draw, sample.spoil_value("num_replicas", 0), entries, table_rows)


def _with_route(sample, drawn, routed):
    """Supplies the route only at call time. Tests copy the arguments, which breaks a handle."""
    sample.arguments["route"], sample.slack = None, drawn.slack()
    sample.pack = lambda rest: (
        rest | {"route": routed.route if rest["route"] is None else rest["route"]}
    )
    return sample.spoil("route", lambda _: routed.route.clone(), "route is not a handle")


@maker("_pool_answers")
def _(draw, sample):
    drawn = DrawnFeatures(draw)
    routed = drawn.routed()
    sample.given(lambda: drawn.entries().lookup(drawn.table), answers=[routed.answers()])
    sample.pack, sample.slack = lambda rest: rest | {"routes": [routed.route]}, drawn.slack()
    return sample.spoil_length("answers").spoil_type("answers")


@maker("_sum_queries")
def _(draw, sample):
    drawn = DrawnFeatures(draw)
    routed, rows = drawn.routed(), len(drawn.table)
    sample.given(
        lambda: drawn.entries().dense_gradient(drawn.grad, rows) / 3, grad=drawn.grad, scale=1 / 3
    )
    sample.run = lambda: [routed.gradient(_call(sample)[0])]
    return _with_route(sample.spoil_length("grad").spoil_type("grad"), drawn, routed)


@maker("_drop_unused_keys")
def _(draw, sample):
    drawn = DrawnFeatures(draw)
    routed, entries = drawn.routed(), drawn.entries()
    used = draw.values(entries.num_bags) > 0
    sample.given(lambda: entries.ids[used[entries.bags]].unique(), keys=routed.shares, used=used)
    sample.run = lambda: [routed.entries(torch.cat(_call(sample))).ids.unique()]
    return _with_route(sample.spoil_length("keys", "used"), drawn, routed)


@maker("_routed_weights_grad")
def _(draw, sample):
    drawn = DrawnFeatures(draw, weighted=True)
    routed = drawn.routed()

    def expected():
        weights = [bags["weights"].double().detach().requires_grad_() for bags in drawn.features]
        features = [f | {"weights": w} for f, w in zip(drawn.features, weights, strict=True)]
        out = drawn.entries(features).lookup(drawn.table)
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(out, weights, drawn.grad.double())]
        )

    sample.given(expected, grad=drawn.grad, answers=routed.answers())
    _with_route(sample.spoil_length("grad", "answers"), drawn, routed).slack *= 1 + draw.width / 10
    return sample


@maker("_answer_queries_")
def _(draw, sample):
    """Keys before, between and after the tables match no row, and read as zeros."""
    sizes = [draw.pick([0, draw.rows()]) for _ in range(draw.between(1, 3))]
    shards, splits = [draw.values(rows, draw.width) for rows in sizes], draw.splits()
    first_keys = [sum(sizes[:i]) + i for i in range(len(sizes))]
    keys = draw.ids(sum(sizes) + len(sizes) + 2, int(splits[-1])) - 1
    lengths = splits.diff() if draw.flag() else None

    def expected():
        zeros = shards[0].new_zeros(1, draw.width)
        table = torch.cat([zeros, *(each for shard in shards for each in (shard, zeros)), zeros])
        offsets = torch.arange(len(keys) + 1) if lengths is None else splits
        return Entries.of_bags(keys + 1, offsets, None, "sum", True).lookup(table)

    sample.given(expected, shards=shards, first_keys=first_keys, keys=keys, lengths=lengths)
    if draw.flag():
        sample.arguments["out"] = shards[0].new_zeros(expected().shape)
        sample.spoil_length("out").written = ("out",)
    sample.spoil("first_keys", lambda firsts: firsts[1:], "first_keys has")
    return sample.spoil_type("shards", "keys")


@maker("_resolve_queries")
def _(draw, sample):
    """A key outside the table matches no row, and adds nothing to the gradient."""
    rows, splits = draw.rows(), draw.splits()
    keys = [draw.ids(rows + 2, count) - 1 for count in (int(splits[-1]), 5)]
    like, lengths = draw.values(0, draw.width), [splits.diff(), None]
    offsets = splits, torch.arange(6)
    grads = [draw.values(len(each) - 1, draw.width) for each in offsets]

    def expected():
        return [
            Entries.of_bags(own + 1, bounds, None, "sum", True).dense_gradient(grad, rows + 2)[1:-1]
            for own, bounds, grad in zip(keys, offsets, grads, strict=True)
        ]

    def run():
        handle = _call(sample)
        return [ops._resolved_grad(g, handle, i, True, False)[0] for i, g in enumerate(grads)]

    sample.given(expected, like=like, num_rows=rows, keys=keys, lengths=lengths).run = run
    return sample.spoil_value("num_rows", -1).spoil_type("keys", "like")


@maker("_sample_digest")
def _(draw, sample):
    shard = draw.values(draw.rows(), draw.width)
    shard = shard.fill_(1) if draw.between(0, 3) == 0 else shard
    first, count, step = draw.between(0, 3), draw.between(0, 70), draw.between(1, 3)

    def expected():
        bits = shard[first::step, :1][:count].flatten().double().view(torch.int64).tolist()
        total = sum(scramble(word + i) for i, word in enumerate(bits))
        return signed([total % 2**64 | 1 if len(set(bits)) > 1 else 0])

    sample.given(expected, shard=shard, first_row=first, count=count, step=step)
    return sample.spoil_value("step", 0).spoil_value("count", -1).spoil_type("shard")
