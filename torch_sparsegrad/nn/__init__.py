"""Embedding tables as modules."""

from ._collection import EmbeddingBagCollection
from ._compact import compact
from ._embedding import Embedding
from ._embedding_bag import EmbeddingBag
from ._stack import EmbeddingStack

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection", "EmbeddingStack", "compact"]
