"""PyTorch's attention functions that hide their projections, written out around plain linear layers.

Each takes the function to call for a linear layer, then the arguments of the function that it stands for.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warptune_runtime.torch import private
from warptune_runtime.torch.ops.base import NoPlanError

LinearFunction = Callable[[Tensor, Tensor, Tensor | None], Tensor]
_PADDING_MASK = 1


class _Attention(NamedTuple):
    linear: LinearFunction
    heads: int
    in_weights: Tensor | Sequence[Tensor]
    """One matrix for q, k and v, or one for each."""
    in_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None
    batch_first: bool
    dropout: float = 0.0

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, mask: Tensor | None,
        need_scores: bool, average: bool, is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        if query.dim() == 2:
            x = query[None]
            key, value = (x if each is query else each[None] for each in (key, value))
            batched = self._replace(batch_first=True)
            out, scores = batched(x, key, value, padding, mask, need_scores, average, is_causal)
            return out[0], None if scores is None else scores[0]
        q, k, v = self._project(query, key, value)
        is_causal = is_causal and padding is None and not need_scores
        if is_causal:
            mask = None
        if mask is not None:
            mask = _additive(torch.unflatten(mask, 0, (-1, self.heads)) if mask.dim() == 3 else mask, q)
        if padding is not None:
            padding = _additive(padding, q).reshape(q.shape[0], 1, 1, k.shape[2])
            mask = padding if mask is None else mask + padding
        if need_scores:
            scores = (q * int(q.shape[-1]) ** -0.5) @ k.mT
            scores = (scores if mask is None else scores + mask).softmax(-1)
            scores = functional.dropout(scores, self.dropout) if self.dropout else scores
            mixed, scores = scores @ v, scores.mean(1) if average else scores
        else:
            mixed, scores = (
                functional.scaled_dot_product_attention(q, k, v, mask, self.dropout, is_causal),
                None,
            )
        mixed = mixed.transpose(1, 2) if self.batch_first else mixed.permute(2, 0, 1, 3)
        return self.linear(mixed.flatten(2), self.out_weight, self.out_bias), scores

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """Each as [batch, heads, tokens, a head's features]."""
        (batch, tokens), weights = (0, 1) if self.batch_first else (1, 0), self.in_weights
        if isinstance(weights, Tensor):
            if query is key and key is value:
                joined = torch.unflatten(self.linear(query, weights, self.in_bias), 2, (3, self.heads, -1))
                return joined.permute(2, batch, 3, tokens, 4).unbind()
            weights = weights.chunk(3)
        biases = (None, None, None) if self.in_bias is None else self.in_bias.chunk(3)
        return [
            torch.unflatten(self.linear(*each), 2, (self.heads, -1)).permute(batch, 2, tokens, 3)
            for each in zip((query, key, value), weights, biases, strict=True)
        ]


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, float("-inf"))


def multi_head_attention(
    linear: LinearFunction, query: Tensor, key: Tensor, value: Tensor, embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor, in_proj_bias: Tensor | None, bias_k: Tensor | None, bias_v: Tensor | None,
    add_zero_attn: bool, dropout_p: float, out_proj_weight: Tensor, out_proj_bias: Tensor | None,
    training: bool = True, key_padding_mask: Tensor | None = None, need_weights: bool = True,
    attn_mask: Tensor | None = None, use_separate_proj_weight: bool = False, q_proj_weight: Any = None,
    k_proj_weight: Any = None, v_proj_weight: Any = None, static_k: Tensor | None = None,
    static_v: Tensor | None = None, average_attn_weights: bool = True, is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    if add_zero_attn or any(each is not None for each in (bias_k, bias_v, static_k, static_v)):
        raise NoPlanError("its attention has keys and values besides the projected ones")
    if is_causal and attn_mask is None:
        raise NoPlanError("its attention is causal and has no mask")
    weights = [q_proj_weight, k_proj_weight, v_proj_weight] if use_separate_proj_weight else in_proj_weight
    dropout = dropout_p if training else 0.0
    attend = _Attention(
        linear, num_heads, weights, in_proj_bias, out_proj_weight, out_proj_bias, False, dropout
    )
    return attend(
        query, key, value, key_padding_mask, attn_mask, need_weights, average_attn_weights, is_causal
    )


def native_attention(
    linear: LinearFunction, query: Tensor, key: Tensor, value: Tensor, embed_dim: int, num_head: int,
    qkv_weight: Tensor, qkv_bias: Tensor, proj_weight: Tensor, proj_bias: Tensor, mask: Tensor | None = None,
    need_weights: bool = True, average_attn_weights: bool = True, mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    if query.is_nested:
        raise NoPlanError("its attention has nested tensors")
    mask = None if mask is None else mask.bool()
    padding, mask = (mask, None) if mask_type == _PADDING_MASK else (None, mask)
    attend = _Attention(linear, num_head, qkv_weight, qkv_bias, proj_weight, proj_bias, True)
    return attend(query, key, value, padding, mask, need_weights, average_attn_weights)


def encoder_layer(
    linear: LinearFunction, src: Tensor, embed_dim: int, num_heads: int, qkv_weight: Tensor, qkv_bias: Tensor,
    proj_weight: Tensor, proj_bias: Tensor, use_gelu: bool, norm_first: bool, eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor, norm_weight_2: Tensor, norm_bias_2: Tensor, ffn_weight_1: Tensor, ffn_bias_1: Tensor,
    ffn_weight_2: Tensor, ffn_bias_2: Tensor, mask: Tensor | None = None, mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    is_token = None
    if src.is_nested:
        # `nn.TransformerEncoder` passes a padded batch on in this form.
        src, is_token = private.padded(src)
        mask, mask_type = ~is_token, _PADDING_MASK

    def self_attention(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return native_attention(
            linear, x, x, x, embed_dim, num_heads, *weights, mask, False, True, mask_type
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = linear(x, ffn_weight_1, ffn_bias_1)
        return linear(functional.gelu(hidden) if use_gelu else hidden.relu(), ffn_weight_2, ffn_bias_2)

    blocks = (self_attention, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)
    for block, weight, bias in blocks:
        if norm_first:
            src = src + block(functional.layer_norm(src, (embed_dim,), weight, bias, eps))
        else:
            src = functional.layer_norm(src + block(src), (embed_dim,), weight, bias, eps)
    return src if is_token is None else private.nested(src, is_token)


COMPOSITES: dict[str, Callable[..., Any]] = {
    "multi_head_attention_forward": multi_head_attention,
    "_native_multi_head_attention": native_attention,
    "_transformer_encoder_layer_fwd": encoder_layer,
}
"""By the name of PyTorch's function. Each raises `NoPlanError` before it does anything, or not at all."""
