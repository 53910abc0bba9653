"""Embedding tables as modules."""

from ._changes import ChangeTracker, apply_changes
from ._collection import EmbeddingBagCollection
from ._compact import compact
from ._hashed import HashEmbedding, HashEmbeddingBag
from ._plain import Embedding, EmbeddingBag
from ._stack import EmbeddingStack

__all__ = [
    "ChangeTracker",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingStack",
    "HashEmbedding",
    "HashEmbeddingBag",
    "apply_changes",
    "compact",
]
