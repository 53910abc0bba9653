"""SASRec (Kang and McAuley, 2018), with the layers of the version in S3-Rec (Zhou et al., 2020).

All the items of a batch are packed into one `[tokens, width]` matrix. Only attention pads, and it
pads each history to less than twice its length.
"""

import torch
from torch import Tensor, nn

import torch_sparsegrad as tsg


def group_by_length(lengths: Tensor) -> tuple[Tensor, ...]:
    """Splits ascending lengths into the groups 1, 2, 3 to 4, 5 to 8, 9 to 16, and so on."""
    _, sizes = lengths.log2().ceil().unique_consecutive(return_counts=True)
    return lengths.split(sizes.tolist())


class Block(nn.Module):
    """Causal self-attention and a feed-forward network, each with a residual and a LayerNorm."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.query_key_value, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.attention_norm = nn.LayerNorm(width, eps=1e-12)
        self.feed_forward_norm = nn.LayerNorm(width, eps=1e-12)

    def attend(self, projections: Tensor, lengths: Tensor) -> Tensor:
        """Attention for one group of histories, from `[tokens, 3 * width]` to `[tokens, width]`."""
        padded = tsg.RaggedTensor.from_row_lengths(projections, lengths).to_padded()
        query, key, value = padded.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # The padding comes after the items, so the causal mask already hides it from them.
        attended = nn.functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout.p if self.training else 0, is_causal=True
        )
        return tsg.RaggedTensor.from_padded(attended.transpose(1, 2).flatten(2), lengths).values

    def forward(self, tokens: Tensor, groups: tuple[Tensor, ...]) -> Tensor:
        """`groups` has the lengths of the histories in `tokens`, from `group_by_length`."""
        projections = self.query_key_value(tokens).split([int(each.sum()) for each in groups])
        attended = torch.cat(list(map(self.attend, projections, groups)))
        tokens = self.attention_norm(tokens + self.dropout(self.output(attended)))
        return self.feed_forward_norm(tokens + self.dropout(self.feed_forward(tokens)))


class SASRec(nn.Module):
    """One table, `items`, embeds both the histories and the candidates for the next item."""

    def __init__(
        self,
        num_items: int,
        width: int = 64,
        layers: int = 2,
        heads: int = 2,
        window: int = 50,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.window = window
        self.items = tsg.nn.Embedding(num_items, width, fused=True)
        self.positions = tsg.nn.Embedding(window, width, fused=True)
        self.norm = nn.Sequential(nn.LayerNorm(width, eps=1e-12), nn.Dropout(dropout))
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        for module in self.modules():
            if isinstance(module, nn.Linear | tsg.nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(self, histories: tsg.RaggedTensor) -> tsg.RaggedTensor:
        """Returns a state for each of the last `window` items of each history, oldest first.

        A state's dot product with an item's embedding is the score of that item coming next.
        """
        order = histories.row_lengths().argsort(stable=True)
        recent = histories[order][:, -self.window :]
        # The latest item has the last position, as in a batch that is padded on the left.
        positions = self.window - 1 - recent.positions().flip(1)
        tokens = self.norm(self.items(recent.values) + self.positions(positions.values))
        groups = group_by_length(recent.row_lengths())
        for block in self.blocks:
            tokens = block(tokens, groups)
        return recent.with_flat_values(tokens)[order.argsort()]

    def score_all(self, histories: tsg.RaggedTensor) -> Tensor:
        """Returns `[histories, num_items]`: the score of each item as the next one."""
        return self(histories)[:, -1] @ self.items.weight.t()
