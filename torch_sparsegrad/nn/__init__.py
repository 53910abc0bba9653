"""Embedding tables as modules."""

from ._collection import EmbeddingBagCollection
from ._compact import compact
from ._embedding_bag import EmbeddingBag

__all__ = ["EmbeddingBag", "EmbeddingBagCollection", "compact"]
