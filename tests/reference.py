"""The formulas in plain float64 PyTorch. Nothing here calls the package."""

import math

import torch


def bag_of_entries(offsets, num_ids):
    """Returns the bag of each id. `offsets` has each bag's start, but not the last bag's end."""
    return torch.repeat_interleave(
        torch.cat([offsets, offsets.new_tensor([num_ids])]).long().diff()
    )


def gains(bags, num_bags, weights, mode):
    if mode == "sum":
        return weights
    terms = weights if mode == "mean" else weights**2
    total = weights.new_zeros(num_bags).index_add(0, bags, terms)[bags]
    safe = torch.where(total == 0, 1, total)
    return torch.where(total == 0, 0, weights / (safe if mode == "mean" else safe.sqrt()))


def _scale_rows(rows, factors):
    return rows.double() * factors.view(-1, *[1] * (rows.dim() - 1))


class Entries:
    """Represents bags as a sparse matrix of (bag, id, gain) triples."""

    def __init__(self, bags, ids, num_bags, weights=None, mode="sum", padding_idx=None):
        ids = ids.reshape(-1).long()
        weights = torch.ones_like(ids) if weights is None else weights.reshape(-1)
        kept = ids != (-1 if padding_idx is None else padding_idx)
        self.bags, self.ids, self.num_bags = bags.long()[kept], ids[kept], num_bags
        self.gains = gains(self.bags, num_bags, weights.double()[kept], mode)

    @classmethod
    def of_bags(
        cls,
        ids,
        offsets=None,
        weights=None,
        mode="mean",
        include_last_offset=False,
        padding_idx=None,
    ):
        if offsets is None:
            offsets = torch.arange(len(ids), device=ids.device) * ids.shape[1]
        elif include_last_offset:
            offsets = offsets[:-1]
        bags = bag_of_entries(offsets, ids.numel()) if len(offsets) else offsets
        return cls(bags, ids, len(offsets), weights, mode, padding_idx)

    def lookup(self, table):
        out = table.new_zeros((self.num_bags, *table.shape[1:]), dtype=torch.float64)
        return out.index_add(0, self.bags, _scale_rows(table[self.ids], self.gains))

    def row_gradient(self, grad):
        rows, inverse = self.ids.unique(return_inverse=True)
        out = grad.new_zeros((len(rows), *grad.shape[1:]), dtype=torch.float64)
        return out.index_add(0, inverse, _scale_rows(grad[self.bags], self.gains)), rows

    def dense_gradient(self, grad, num_rows):
        values, rows = self.row_gradient(grad)
        return values.new_zeros(num_rows, *grad.shape[1:]).index_add(0, rows, values)


def _row_sums(rows):
    """Returns each row's sum, in a shape that broadcasts against `rows`."""
    return rows.sum(list(range(1, rows.dim())), keepdim=True) if rows.dim() > 1 else rows


def ftrl(
    w,
    n,
    z,
    g,
    lr,
    lr_power=-0.5,
    l1=0.0,
    l2=0.0,
    l2_shrinkage=0.0,
    beta=0.0,
    clip_weight_min=-math.inf,
    clip_weight_max=math.inf,
    multiply_linear_by_lr=False,
    warm_start=False,
    l21=0.0,
    precision=1e-6,
):
    def denominator(power):
        return power + beta + 2 * lr * l2 if multiply_linear_by_lr else (power + beta) / lr + 2 * l2

    threshold = lr * l1 if multiply_linear_by_lr else l1
    limit = (lr * l21 if multiply_linear_by_lr else l21) * math.prod(w.shape[1:]) ** 0.5

    def weight_from(n, z):
        q = denominator(n**-lr_power)
        u = z.clamp(-threshold, threshold) - z
        if l21:
            u = u * (1 - limit / _row_sums(u * u).sqrt()).clamp(min=0)
        return torch.where(q == 0, 0, u / q).clamp(clip_weight_min, clip_weight_max)

    if warm_start:  # reset the linear term wherever the state does not reproduce the weight
        is_foreign = ~torch.isclose(w, weight_from(n, z).to(w.dtype), rtol=precision, atol=0)
        is_foreign = _row_sums(is_foreign.double()) > 0 if l21 else is_foreign
        u = w * denominator(n**-lr_power)
        u = u * (1 + limit / _row_sums(u * u).sqrt().clamp(min=1e-100))
        z = torch.where(is_foreign, -u - w.sign() * threshold, z)
    new_n = n + g * g
    change = new_n**-lr_power - n**-lr_power
    g = g + 2 * l2_shrinkage * w
    z = z + (lr * g - change * w if multiply_linear_by_lr else g - change * w / lr)
    return weight_from(new_n, z), new_n, z


def _descend(w, lr, above, below, clip_weight_min=-math.inf, clip_weight_max=math.inf):
    w = w - lr * torch.where(below == 0, 0, above / below)
    return w.clamp(clip_weight_min, clip_weight_max)


def sgd(w, g, lr, step=0, **clip):
    return (_descend(w, lr, g, torch.ones_like(g), **clip),)


def adagrad(w, total, g, lr, lr_decay=0, weight_decay=0, eps=0, maximize=False, step=1, **clip):
    g = (-g if maximize else g) + weight_decay * w
    total = total + g * g
    return _descend(w, lr / (1 + (step - 1) * lr_decay), g, total.sqrt() + eps, **clip), total


def rowwise_adagrad(w, total, g, lr, eps, step=0):
    squares = _row_sums(g * g)
    total = total + squares.flatten() / max(1, math.prod(g.shape[1:]))
    return _descend(w, lr, g, total.view_as(squares).sqrt() + eps), total


def adam(w, m, v, g, lr, betas, eps, weight_decay=0, use_sum_inside_sqrt=False, step=0, **clip):
    """Applies one Adam update. `step=0` turns bias correction off."""
    m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
    root = (v + eps**2).sqrt() if use_sum_inside_sqrt else v.sqrt() + eps
    correction = (1 - betas[1] ** step) ** 0.5 / (1 - betas[0] ** step) if step else 1
    return _descend(w * (1 - lr * weight_decay), lr * correction, m, root, **clip), m, v


def update_rows(rule, tensors, values, rows, *settings, **named):
    """Returns float64 copies of `tensors`, with `rule` applied to the given rows."""
    results = [tensor.detach().to(torch.float64, copy=True) for tensor in tensors]
    updated = rule(*(result[rows] for result in results), values, *settings, **named)
    for result, new in zip(results, updated, strict=True):
        result[rows] = new
    return results


def pack_csr(features, table_rows, combiners, replicas, cores, cuts):
    """Returns the four arrays of the SparseCore CSR layout, as lists.

    Each feature is (table, ids, offsets, weights), and its offsets include the last bag's end.
    """

    def up8(n):
        return -(-n // 8) * 8

    shards = replicas * cores
    tokens = [up8(-(-rows // shards)) for rows in table_rows]
    bucket_width = -(-sum(tokens) * shards // 64)
    partitions, first_sample = {}, 0
    for table, ids, offsets, weights in features:
        entries = Entries.of_bags(ids, offsets, weights, combiners[table], True)
        per_core = entries.num_bags // cores
        for bag, i, gain in zip(
            *(t.tolist() for t in (entries.bags, entries.ids, entries.gains)), strict=True
        ):
            shard, token = (i + table * cores) % shards, sum(tokens[:table]) + i // shards
            minibatch = sum(cut <= (token * shards + shard) // bucket_width for cut in cuts)
            partition = partitions.setdefault((bag // per_core, minibatch, shard), {})
            key = token, first_sample + bag % per_core
            partition[key] = partition.get(key, 0.0) + gain
        first_sample += per_core
    pointers, rows = [], []
    for core in range(cores):
        for minibatch in range(len(cuts) + 1):
            for shard in range(shards):
                partition = partitions.get((core, minibatch, shard), {})
                rows += [
                    (sample, token, gain) for (token, sample), gain in sorted(partition.items())
                ]
                pointers.append(len(rows))
                rows += [(2**31 - 1, 2**31 - 1, 2.0**31)] * (-len(rows) % 8)
            pointers += [len(rows)] * (-shards % 8)
    return pointers, *([row[i] for row in rows] for i in range(3))
