"""From raw columns to ids."""

from .._ragged.ids import Ids
from ._encoder import Encoder
from ._functions import cross, fingerprint, hash_bucket, strings, to_number
from ._kinds import Category, Cross, Number, Pairs, Time

__all__ = [
    "Category",
    "Cross",
    "Encoder",
    "Ids",
    "Number",
    "Pairs",
    "Time",
    "cross",
    "fingerprint",
    "hash_bucket",
    "strings",
    "to_number",
]
