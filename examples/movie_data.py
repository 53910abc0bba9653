"""Reads users' ratings and movies' genres from a MovieLens folder, or generates them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import torch_sparsegrad as tsg


class Ratings(NamedTuple):
    movies: tsg.RaggedTensor  # [users, (ratings)]: the movies that each user rated, oldest first
    liked: tsg.RaggedTensor  # shaped like `movies`: 1 for four stars or more, else 0
    genres: tsg.RaggedTensor  # [movies, (genres)]: each movie's genre ids


def _read_columns(folder: Path, stem: str, numeric: list[str], other: list[str]) -> list[Any]:
    """Returns a NumPy array for each named column of `<stem>.csv`, the numeric ones first."""
    columns: dict[str, list[Any]] = {name: [] for name in numeric + other}
    for batch in tsg.data.read(folder / f"{stem}.csv*", 2**16):
        for name, parts in columns.items():
            if name not in batch:
                raise ValueError(f"{stem}.csv has no column {name}; it has {batch.columns}")
            parts.append(batch[name].to_numpy(zero_copy_only=False))
            if name in numeric:
                numbers = tsg.features.to_number(batch[name]).numpy()
                for cell in parts[-1][np.isnan(numbers)][:1]:
                    raise ValueError(f"{stem}.csv has the {name} {cell!r}, which is no number")
                parts[-1] = numbers
    if not columns[numeric[0]]:
        raise ValueError(f"{stem}.csv has no rows")
    return [np.concatenate(parts) for parts in columns.values()]


def _by_user(users: Tensor, movies: Tensor, liked: Tensor, genres: tsg.RaggedTensor) -> Ratings:
    """Groups the ratings by user. `users` has each rating's user, and must be sorted."""
    histories = tsg.RaggedTensor.from_value_rowids(movies, users)
    return Ratings(histories, histories.with_flat_values(liked.long()), genres)


def read_movielens(folder: Path) -> Ratings:
    ids, labels = _read_columns(folder, "movies", ["movieId"], ["genres"])
    row_of = {movie: row for row, movie in enumerate(ids.tolist())}
    names: dict[str, int] = {}
    genres = [
        [
            names.setdefault(name, len(names))
            for name in label.split("|")
            if name not in ("", "(no genres listed)")
        ]
        for label in labels
    ]
    names_of_ratings = ["userId", "rating", "timestamp", "movieId"]
    users, stars, times, rated = _read_columns(folder, "ratings", names_of_ratings, [])
    if unlisted := set(rated.tolist()) - row_of.keys():
        raise ValueError(f"ratings.csv has the movie {min(unlisted):.0f}, which movies.csv lacks")
    movies: Any = np.array([row_of[movie] for movie in rated.tolist()])
    order = np.lexsort((movies, times, users))
    users = np.unique(users[order], return_inverse=True)[1]
    users, movies, liked = map(torch.from_numpy, (users, movies[order], stars[order] >= 4))
    return _by_user(users, movies, liked, tsg.RaggedTensor.from_list(genres, torch.int64))


def generate_ratings(users: int = 600, movies: int = 2000, kinds: int = 18) -> Ratings:
    """Generates users who have a taste for each genre, and histories of long-tailed lengths.

    A user either goes on to a movie's sequel, which has the next number, or picks a popular one.
    """
    random = torch.Generator().manual_seed(0)
    has_genre = torch.rand(movies, kinds, generator=random) < 0.12
    rows, columns = has_genre.nonzero().t()
    lengths = (torch.randn(users, generator=random) * 0.8 + 4).exp().long() + 10
    user = torch.repeat_interleave(lengths)
    picks = (movies * torch.rand(user.shape, generator=random) ** 2).long()
    steps = torch.arange(len(user))
    last_pick = (steps * (torch.rand(user.shape, generator=random) < 0.6)).cummax(0).values
    movie = (picks[last_pick] + steps - last_pick) % movies
    taste = 1.5 * torch.randn(users, kinds, generator=random)
    liked = (
        torch.rand(user.shape, generator=random) < (taste[user] * has_genre[movie]).sum(1).sigmoid()
    )
    return _by_user(user, movie, liked, tsg.RaggedTensor.from_value_rowids(columns, rows, movies))
