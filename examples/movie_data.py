"""Ratings and each movie's genres: from a MovieLens folder, or generated."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from delimited import DataError, convert, find_layout, parse_number, place_of, read_blocks
from torch import Tensor

import torch_sparsegrad as tsg


class Ratings(NamedTuple):
    movies: tsg.RaggedTensor  # [users, (ratings)], oldest first
    liked: tsg.RaggedTensor  # the same rows: 1 for four stars or more, else 0
    genres: tsg.RaggedTensor  # [movies, (genres)]


def _read_columns(
    folder: Path, stem: str, parsers: Mapping[str, Callable[[str], Any]]
) -> list[Any]:
    paths = [path for end in (".csv", ".csv.gz") if (path := folder / (stem + end)).exists()]
    if not paths:
        raise DataError(f"{folder} has no {stem}.csv or {stem}.csv.gz")
    layout = find_layout(paths[0], lambda cells: set(parsers) <= set(cells), " and ".join(parsers))
    columns: list[list[Any]] = [[] for _ in parsers]
    for block in read_blocks(layout):
        done = sum(map(len, columns[0]))
        for column, (name, parse) in zip(columns, parsers.items(), strict=True):
            column.append(convert(partial(place_of, layout), name, block[name], done, parse))
    if sum(map(len, columns[0])) == 0:
        raise DataError(f"{paths[0]} has no rows")
    return [np.concatenate(column) for column in columns]


def _by_user(users: Tensor, movies: Tensor, liked: Tensor, genres: tsg.RaggedTensor) -> Ratings:
    histories = tsg.RaggedTensor.from_value_rowids(movies, users)
    return Ratings(histories, histories.with_flat_values(liked.long()), genres)


def read_movielens(folder: Path) -> Ratings:
    ids, labels = _read_columns(folder, "movies", {"MOVIEID": parse_number, "GENRES": str})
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

    def parse_movie(text: str) -> int:
        if parse_number(text) not in row_of:
            raise ValueError("movies.csv does not list it")
        return row_of[parse_number(text)]

    parsers = dict.fromkeys(("USERID", "RATING", "TIMESTAMP"), parse_number) | {
        "MOVIEID": parse_movie
    }
    users, stars, times, movies = _read_columns(folder, "ratings", parsers)
    order = np.lexsort((movies, times, users))
    users = np.unique(users[order], return_inverse=True)[1]
    users, movies, liked = map(torch.from_numpy, (users, movies[order], stars[order] >= 4))
    return _by_user(users, movies, liked, tsg.RaggedTensor.from_list(genres, torch.int64))


def generate_ratings(users: int = 600, movies: int = 2000, kinds: int = 18) -> Ratings:
    """Each user has a taste for each genre, and histories have long-tailed lengths.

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
