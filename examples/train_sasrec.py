"""Trains SASRec to predict each user's next item, and tests it by ranking all items.

A user's last item is the test, and the one before it is the validation, which chooses the epoch.
"""

import argparse
import copy
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sasrec import SASRec
from sequence_data import generate_histories, read_histories
from torch import Tensor

import torch_sparsegrad as tsg

TOP = 10
SHORTEST = 3  # a history needs an item for the model to read, one to validate and one to test


class Quality(NamedTuple):
    hit_rate: float
    ndcg: float

    def __str__(self) -> str:
        return f"hit rate at {TOP} {self.hit_rate:.4f}, NDCG at {TOP} {self.ndcg:.4f}"


@torch.no_grad()
def evaluate(score: Callable[[tsg.RaggedTensor], Tensor], histories: tsg.RaggedTensor) -> Quality:
    """Ranks the last item of each history among all the items that are not earlier in it.

    `score` maps the earlier items to `[histories, items]`, and its result is overwritten. The last
    item loses every tie, and counts as a miss if it repeats an earlier item.
    """
    ranks = []
    for start in range(0, len(histories), 256):
        batch = histories[start : start + 256]
        scores = score(seen := batch[:, :-1])
        scores[seen.value_rowids(), seen.values] = -math.inf
        own = scores.gather(1, batch[:, -1][:, None])
        best = scores.topk(min(TOP + 1, scores.shape[1])).values
        ranks.append((best >= own).sum(1).where(own[:, 0].isfinite(), TOP + 1))
    rank = torch.cat(ranks).double()
    is_hit = rank <= TOP
    return Quality(float(is_hit.double().mean()), float((is_hit / (rank + 1).log2()).mean()))


def sampled_softmax_loss(model: SASRec, histories: tsg.RaggedTensor, negatives: int) -> Tensor:
    """At each position, the next item competes with random items that the whole batch shares."""
    states = model(histories[:, :-1]).values
    targets = histories[:, 1:][:, -model.window :].values
    count = model.items.num_embeddings
    others = model.items(torch.randint(count, (min(negatives, count),), device=targets.device))
    margins = (states @ others.t()).logsumexp(1) - (states * model.items(targets)).sum(1)
    return torch.nn.functional.softplus(margins).mean()


def train(model: SASRec, histories: tsg.RaggedTensor, args: argparse.Namespace) -> int:
    """Holds each history's last item out, and keeps the epoch that ranks it best, by NDCG.

    Returns that epoch's number, and leaves its weights in the model.
    """
    known = histories[histories.row_lengths() > 2][:, :-1]
    # An item's row learns from few examples, so it needs a higher rate than the layers can bear.
    table = model.items.weight
    others = [each for each in model.parameters() if each is not table]
    groups: list[dict[str, Any]] = [{"params": [table], "lr": args.item_lr}, {"params": others}]
    optimizer = tsg.optim.SparseAdam(groups, lr=args.lr)
    best_ndcg = -math.inf
    for epoch in range(1, args.epochs + 1):
        model.train()
        for users in torch.randperm(len(known), device=known.device).split(args.batch_size):
            sampled_softmax_loss(model, known[users], args.negatives).backward()
            optimizer.step()
            optimizer.zero_grad()
        quality = evaluate(model.eval().score_all, histories)
        print(f"epoch {epoch}: validation {quality}", flush=True)
        if quality.ndcg > best_ndcg:
            best_ndcg, best_epoch, weights = quality.ndcg, epoch, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    return best_epoch


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    about = "a line for each user: their id, then their items, oldest first (default: generated)"
    add("--data", type=Path, metavar="FILE", help=about)
    add("--epochs", type=int, default=25, help="default: %(default)s")
    add("--batch-size", type=int, default=256, help="users in a step (default: %(default)s)")
    add("--negatives", type=int, default=512, help="random items in a step (default: %(default)s)")
    add("--lr", type=float, default=0.001, help="Adam's learning rate (default: %(default)s)")
    add("--item-lr", type=float, default=0.004, help="the item table's (default: %(default)s)")
    add("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args(words)
    for name in ("epochs", "batch_size", "negatives", "lr", "item_lr"):
        if not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive and finite")
    return args


def main(words: list[str] | None = None) -> None:
    args = parse_arguments(words)
    try:
        given = read_histories(args.data) if args.data else generate_histories()
    except ValueError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: cannot read {args.data}: {error}")
    if given.row_lengths().max() <= SHORTEST:
        sys.exit(
            f"error: no user in {args.data} has {SHORTEST + 1} items: "
            "two to train on, one to validate and one to test"
        )
    histories = given[given.row_lengths() >= SHORTEST]
    if left_out := len(given) - len(histories):
        print(f"Left out {left_out:,} user(s) with fewer than {SHORTEST} items.")
    item_ids, rows = histories.values.unique(return_inverse=True)  # the ids may have gaps
    histories = histories.with_flat_values(rows)
    print(
        f"Training on {args.data or 'generated histories'}: {len(histories):,} users, "
        f"{len(item_ids):,} items, {len(rows):,} events."
    )

    torch.manual_seed(args.seed)
    model = SASRec(len(item_ids))
    print(f"Kept epoch {train(model, histories[:, :-1], args)} of {args.epochs}.")
    counts = torch.bincount(histories[:, :-2].values, minlength=len(item_ids)).float()
    print(f"test, SASRec:     {evaluate(model.score_all, histories)}")
    print(f"test, popularity: {evaluate(lambda seen: counts.repeat(len(seen), 1), histories)}")


if __name__ == "__main__":
    main()
