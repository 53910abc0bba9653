"""Embedding tables as modules."""

from ._changes import apply_changes
from ._collection import EmbeddingBagCollection
from ._compact import compact
from ._hashed import HashEmbedding, HashEmbeddingBag
from ._plain import Embedding, EmbeddingBag
from ._stack import EmbeddingStack
from ._tracker import ChangeTracker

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
