"""Trains two models by attention over each user's history, with no padding.

One predicts whether a user likes a movie, from two ragged levels: user, then movie, then genre. The
other, in next_item.py, predicts which movie comes next.
"""

import argparse
import sys
from pathlib import Path

import next_item
import torch
from movie_data import Ratings, generate_ratings, read_movielens
from torch import Tensor, nn

import torch_sparsegrad as tsg

HELD_OUT = 5  # this many of each user's last ratings are the test set


class HistoryModel(nn.Module):
    """Predicts whether a user likes a movie, from their ratings of movies with similar genres."""

    def __init__(self, movies: int, genres: int, width: int = 16) -> None:
        super().__init__()
        self.genres = nn.Parameter(0.5 * torch.randn(genres, width))
        self.popularity = nn.Parameter(torch.zeros(movies))
        self.strength = nn.Parameter(torch.ones(()))

    def forward(
        self,
        history: tsg.RaggedTensor,
        liked: tsg.RaggedTensor,
        movie: Tensor,
        genres: tsg.RaggedTensor,
    ) -> Tensor:
        """Returns the logit that each user likes their candidate, `movie`.

        `history` is `[users, (movies), (genres)]`, and `liked` is `[users, (movies)]`. `genres` has
        the candidates' genres, `[users, (genres)]`.
        """
        seen = tsg.gather(self.genres, history).mean(2)  # [users, (movies), width]
        candidate = tsg.gather(self.genres, genres).mean(1)  # [users, width]
        attention = (seen * candidate[:, None]).sum(2).softmax(1)  # [users, (movies)]
        verdict = (attention * (2 * liked - 1)).sum(1)
        return self.strength * verdict + tsg.gather(self.popularity, movie)


def predict(
    model: HistoryModel, data: Ratings, users: Tensor, position: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the logit and the label of each user's rating at `position`, given earlier ones."""
    first = data.movies.row_splits[users]
    earlier = tsg.RaggedTensor.from_row_lengths(first.repeat_interleave(position), position)
    earlier += earlier.positions()  # indices into the flat vector of all users' ratings
    genres = data.genres[data.movies.values[earlier.values]]
    history = tsg.RaggedTensor.from_row_splits(genres, earlier.row_splits)
    movie = data.movies.values[first + position]
    logits = model(history, tsg.gather(data.liked.values, earlier), movie, data.genres[movie])
    return logits, data.liked.values[first + position].float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a MovieLens folder: ratings.csv and movies.csv")
    parser.add_argument(
        "--steps", type=int, default=600, help="the next-item model takes 3 times as many"
    )
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    try:
        data = read_movielens(args.data) if args.data else generate_ratings()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    data = Ratings(*(part.to(args.device) for part in data))
    known = data.movies.row_lengths() - HELD_OUT
    users = (known > 0).nonzero()[:, 0]
    if len(users) == 0:
        sys.exit(f"error: no user has more than {HELD_OUT} ratings")
    source = args.data or "generated ratings"
    print(f"Training on {source}: {len(users):,} users, {len(data.movies.values):,} ratings.")

    torch.manual_seed(0)
    kinds = len(data.genres.values.unique())
    model = HistoryModel(len(data.genres), kinds).to(args.device)
    optimizer = tsg.optim.Adagrad(model.parameters(), lr=0.3, initial_accumulator_value=1.0)
    for _ in range(args.steps):
        batch = users[torch.randint(len(users), (128,))]
        position = (torch.rand(len(batch)).to(args.device) * known[batch]).long()
        logits, labels = predict(model, data, batch, position)
        nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum").backward()
        optimizer.step()
        optimizer.zero_grad()

    metrics = tsg.metrics.ClickMetrics()
    with torch.no_grad():
        for batch in users.split(1024):
            for offset in range(HELD_OUT):
                metrics.update(*predict(model, data, batch, known[batch] + offset))
    print("test log loss {log_loss:.4f}\ntest AUC      {auc:.4f}".format(**metrics.compute()))
    next_item.report(data.movies, len(data.genres), users, HELD_OUT, 3 * args.steps)


if __name__ == "__main__":
    main()
