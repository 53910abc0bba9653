"""What an encoder returns. All that the class defines also compiles under TorchScript."""

import torch
from torch import Tensor

from .._base.library import ops
from .._base.torch_internals import register_container
from .tensor import RaggedTensor

Arrays = tuple[Tensor, Tensor | None, Tensor | None]  # ids, offsets and weights


class Ids:
    """The ids of a batch's features, as `Encoder` returns them.

    ``ids[name]`` is one feature's ids, as a RaggedTensor with a row for each example. A stack or a
    collection takes the whole object, and reads its own features by name. An `nn.EmbeddingBag`
    takes it too, and pools all the ids of an example as one bag.

    Args:
        values: A vector of all ids, example by example, and within an example feature by feature.
        splits: The ``examples * features + 1`` bounds in ``values`` of each example's features, or
            None if every feature has exactly one id in each example.
        weights: A vector with a weight for each id, or None if no feature is `Pairs`.
        names: The features' names, in their order.
    """

    def __init__(
        self, values: Tensor, splits: Tensor | None, weights: Tensor | None, names: list[str]
    ) -> None:
        self.values = values
        self.splits = splits
        self.weights = weights
        self.names = names

    def __len__(self) -> int:
        return self._num_examples()

    def _num_examples(self) -> int:
        """Returns the batch size. Unlike `len`, this keeps a dynamic size dynamic in an export."""
        splits = self.splits
        return (self.values.shape[0] if splits is None else splits.shape[0] - 1) // len(self.names)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def keys(self) -> list[str]:
        """Returns the features' names."""
        return list(self.names)

    def __getitem__(self, name: str) -> RaggedTensor:
        values, splits, _ = self._by_feature([name])
        if splits is None:
            splits = torch.arange(values.shape[0] + 1, device=values.device)
        return RaggedTensor(values.reshape(-1), [splits], False)

    def weights_of(self, name: str) -> RaggedTensor:
        """Returns weights shaped like ``ids[name]``: ones, unless it is or crosses `Pairs`."""
        ids, weights = self[name], self._by_feature([name])[2]
        ones = torch.ones_like(ids.flat_values, dtype=torch.float32)
        return ids.with_flat_values(ones if weights is None else weights)

    def to(self, device: torch.device, non_blocking: bool = False) -> "Ids":
        """Returns these ids on ``device``."""
        splits, weights = self.splits, self.weights
        return Ids(
            self.values.to(device, non_blocking=non_blocking),
            None if splits is None else splits.to(device, non_blocking=non_blocking),
            None if weights is None else weights.to(device, non_blocking=non_blocking),
            self.names,
        )

    def _examples(self, begin: int, end: int) -> "Ids":
        """Returns the examples from `begin` to `end`, whose ids are a view of these."""
        splits, weights, count = self.splits, self.weights, len(self.names)
        if splits is None:
            return Ids(self.values[begin * count : end * count], None, None, self.names)
        splits = splits[begin * count : end * count + 1]
        first, last = int(splits[0]), int(splits[-1])
        own_weights = None if weights is None else weights[first:last]
        return Ids(self.values[first:last], splits - first, own_weights, self.names)

    def _by_example(self) -> Arrays:
        """Returns ids, offsets and weights with one bag an example. Offsets include the last."""
        splits = self.splits
        if splits is None:
            return self.values.view(-1, len(self.names)), None, None
        return self.values, splits[:: len(self.names)], self.weights

    def _by_feature(self, names: list[str]) -> Arrays:
        """Returns the ids, offsets and weights of these features, in the layout a stack takes."""
        splits, weights, count = self.splits, self.weights, len(self.names)
        if splits is None and names == self.names:
            return self.values.view(-1, count), None, None
        position_of = {name: i for i, name in enumerate(self.names)}
        for name in names:
            if name not in position_of:
                raise ValueError(f"the ids lack the feature '{name}'; they have {self.names}")
        positions = torch.tensor([position_of[name] for name in names], device=self.values.device)
        if splits is None:
            return self.values.view(-1, count).index_select(1, positions), None, None
        examples = torch.arange(self._num_examples(), device=splits.device)
        bags = (positions.unsqueeze(1) + examples * count).view(-1)
        offsets, entries = ops.ragged_take_rows(splits, self.values.shape[0], bags)
        own_weights = None if weights is None else ops.gather(weights, entries)
        return ops.gather(self.values, entries), offsets, own_weights


def require_alone(offsets: bool, weights: bool) -> None:
    """Raises if a module was given offsets or weights beside `Ids`, as the two flags say."""
    if offsets or weights:
        raise ValueError(
            "offsets or per_sample_weights is given, but an encoder's ids have their own; pass "
            "the ids alone"
        )


register_container(Ids, ("values", "splits", "weights"), lambda ids: ids.names, validates=False)
