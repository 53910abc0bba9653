"""Embedding tables as modules."""

from ._changes import ChangeTracker, apply_changes
from ._collection import EmbeddingBagCollection
from ._compact import compact
from ._embedding import Embedding
from ._embedding_bag import EmbeddingBag
from ._hash_embedding_bag import HashEmbeddingBag
from ._stack import EmbeddingStack

__all__ = [
    "ChangeTracker",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingStack",
    "HashEmbeddingBag",
    "apply_changes",
    "compact",
]
