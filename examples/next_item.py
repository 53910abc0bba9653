"""Predicts the movie that a user rates next, by attention over their latest ones."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import torch_sparsegrad as tsg

WINDOW = 50  # the model reads only this many of a user's latest movies
NEGATIVES = 512  # random movies that are added to each step's candidates
TOP = 10


class NextItemModel(nn.Module):
    def __init__(self, movies: int, width: int = 32) -> None:
        super().__init__()
        self.seen = tsg.nn.Embedding(movies, width, fused=True)
        self.age = tsg.nn.Embedding(WINDOW, width, fused=True)
        self.target = tsg.nn.Embedding(movies, width + 1, fused=True)  # the last column is a bias
        self.norm = nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.3))
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width)
        for table in (self.seen, self.age, self.target):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, movies: Tensor, lengths: Tensor, candidates: Tensor) -> Tensor:
        """Returns the scores, `[users, candidates]`.

        `movies` has the users' histories end to end, each oldest first. No length may be 0.
        """
        history = tsg.RaggedTensor.from_row_lengths(movies, lengths)
        age = history.positions().flip(1)
        recent = age < WINDOW
        items = self.norm(self.seen(history[recent]))  # [users, (movies), width]
        keys = self.key(items + self.age(age[recent]))
        affinity = (keys * self.query(items[:, -1])[:, None]).sum(2) / keys.shape[2] ** 0.5
        user = (items * affinity.softmax(1)[..., None]).sum(1)
        targets = self.target(candidates)
        return user @ targets[:, :-1].t() + targets[:, -1]


def _before(movies: tsg.RaggedTensor, users: Tensor, position: Tensor) -> tsg.RaggedTensor:
    """Returns the first `position[i]` movies of the user `users[i]`."""
    rows = movies[users]
    return rows[rows.positions() < position[:, None]]


def train(model: NextItemModel, known: tsg.RaggedTensor, steps: int) -> None:
    """Trains with a sampled softmax, over the batch's next movies and some random ones."""
    optimizer = tsg.optim.SparseAdam(model.parameters(), lr=0.005)
    position = known.positions().values
    count = model.target.num_embeddings
    (examples,) = position.nonzero(as_tuple=True)
    # The logQ correction: a logit is lowered by the log of its movie's expected count among the
    # candidates. Without it, popular movies would be penalised for being frequent negatives.
    frequency = torch.bincount(known.values[examples], minlength=count) / len(examples)
    model.train()
    for _ in range(steps if len(examples) else 0):
        batch = examples[torch.randint(len(examples), (256,))]
        lengths = position[batch].clamp(max=WINDOW)
        window = tsg.RaggedTensor.from_row_lengths(batch.repeat_interleave(lengths), lengths)
        history = known.values[(window + window.positions() - lengths[:, None]).values]
        others = torch.randint(count, (NEGATIVES,), device=batch.device)
        candidates = torch.cat([known.values[batch], others])
        expected = len(batch) * frequency[candidates] + NEGATIVES / count
        logits = model(history, lengths, candidates) - expected.log()
        nn.functional.cross_entropy(
            logits, torch.arange(len(batch), device=batch.device)
        ).backward()
        optimizer.step()
        optimizer.zero_grad()


Scorer = Callable[[tsg.RaggedTensor], Tensor]


@torch.no_grad()
def hit_rate(score: Scorer, movies: tsg.RaggedTensor, users: Tensor, held_out: int) -> float:
    """Returns the share of held-out movies that rank in the top ten of the user's unrated ones."""
    hits = 0
    for batch in users.split(512):
        for back in range(1, held_out + 1):
            history = _before(movies, batch, movies.row_lengths()[batch] - back)
            scores = score(history).clone()
            scores[history.value_rowids(), history.values] = -torch.inf
            best = scores.topk(min(TOP, scores.shape[1])).indices
            hits += int((best == movies[batch][:, -back][:, None]).sum())
    return hits / (held_out * len(users))


def report(movies: tsg.RaggedTensor, count: int, users: Tensor, held_out: int, steps: int) -> None:
    """Trains a model of `count` movies, and prints its hit rate beside that of popularity."""
    known = movies[:, :-held_out]
    model = NextItemModel(count).to(movies.device)
    train(model, known, steps)
    model.eval()
    everything = torch.arange(count, device=movies.device)
    popularity = torch.bincount(known.values, minlength=count).float()
    scorers: dict[str, Scorer] = {
        "next item": lambda history: model(history.values, history.row_lengths(), everything),
        "popularity": lambda history: popularity.expand(len(history), -1),
    }
    for name, score in scorers.items():
        print(f"hit rate at {TOP}, {name:<10} {hit_rate(score, movies, users, held_out):.4f}")
