"""Attention over packed rows: softmax(q·kᵀ/√d) over the keys that a plan allows, dropout, ·v."""

from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from vlfast.ops import attention_kernel
from vlfast.ops.attention_kernel import Stream
from vlfast.ops.plan import AttentionPlan

# Merged [rows, 3·width] as Q | K | V, or Q [query_rows, width] with K | V [key_rows, 2·width].
Projection = Tensor | tuple[Tensor, Tensor]

# Not cuDNN's, which plans afresh for each shape; here nearly every batch has a new one.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(rows: Projection, plan: AttentionPlan, heads: int, dropout: float = 0.0) -> Tensor:
    """Returns [query_rows, width]."""
    streams = [_stream(rows, plan)]
    if attention_kernel.applies(streams, heads):
        return attention_kernel.run(streams, heads, dropout)[0]
    return attention_reference(*split_projection(rows), plan, heads, dropout)


def co_attention(
    a: Projection,
    b: Projection,
    a_to_b: AttentionPlan,
    b_to_a: AttentionPlan,
    heads: int,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Each stream's queries attend to the other's keys. Returns the rows of `a`, then of `b`."""
    streams = [_stream(a, a_to_b), _stream(b, b_to_a)]
    if attention_kernel.applies(streams, heads):
        a_out, b_out = attention_kernel.run(streams, heads, dropout)
        return a_out, b_out
    (a_query, *a_keys), (b_query, *b_keys) = split_projection(a), split_projection(b)
    return (
        attention_reference(a_query, b_keys[0], b_keys[1], a_to_b, heads, dropout),
        attention_reference(b_query, a_keys[0], a_keys[1], b_to_a, heads, dropout),
    )


def _stream(rows: Projection, plan: AttentionPlan) -> Stream:
    return Stream(rows, None, plan) if isinstance(rows, Tensor) else Stream(*rows, plan)


def split_projection(rows: Projection) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = (
        rows.chunk(3, 1) if isinstance(rows, Tensor) else (rows[0], *rows[1].chunk(2, 1))
    )
    return query, key, value


def attention_reference(
    query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, heads: int, dropout: float = 0.0
) -> Tensor:
    """The definition, and the path wherever the kernel does not run."""
    if not (plan.runs[:, 1] > plan.runs[:, 0]).any():  # zeros that still have gradients
        return (query[:0].sum() + key[:0].sum() + value[:0].sum()).repeat(query.shape)
    blocks = plan.padded(query.device)

    def select(rows: Tensor, index: Tensor | None) -> Tensor:
        return rows if index is None else rows.index_select(0, index)

    def gather(rows: Tensor, index: Tensor | None) -> Tensor:  # [blocks, heads, length, head width]
        rows = select(rows, index).unflatten(0, (blocks.count, -1))
        return rows.unflatten(2, (heads, -1)).transpose(1, 2)

    with sdpa_kernel(_BACKENDS):
        out = functional.scaled_dot_product_attention(
            gather(query, blocks.queries),
            gather(key, blocks.keys),
            gather(value, blocks.keys),
            attn_mask=blocks.mask,
            dropout_p=dropout,
        )
    out = select(out.transpose(1, 2).reshape(-1, query.shape[1]), blocks.slots)
    return out if blocks.filler is None else out.masked_fill(blocks.filler, 0)
