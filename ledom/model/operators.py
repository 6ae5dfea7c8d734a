"""A block's operations other than attention, in eager PyTorch. Training uses those of `ExecutionConfig` instead."""

from collections.abc import Callable
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from ledom.kernels.reference import apply_swiglu, rms_norm
from ledom.model.rope import apply_rotary_emb

LinearFn = Callable[[Tensor, Tensor], Tensor]  # (x, weight) -> x @ weight.T
HeadCounts = tuple[int, int, int]  # (num_heads, num_kv_heads, num_kv_heads), for q, k and v

_TILE_SIZE, _MAX_TILED_ROW_COUNT, _MIN_TILED_WEIGHT_COUNT = 32, 128, 2**17


def prepare_qkv(
    qkv: Tensor,  # (batch_size, seq_len, sum(head_counts) * head_dim)
    head_counts: HeadCounts,
    rope: Tensor | None,
    bias: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Add `bias`, split `qkv`, and apply QK-norm and RoPE, omitting each step whose argument is None.

    Returns q, k and v of shape (batch_size, seq_len, head_count, head_dim), as copies so that `qkv` can be freed.
    """

    def transform_heads(x: Tensor, norm_weight: Tensor | None = None, rope: Tensor | None = None) -> Tensor:
        if norm_weight is not None:  # its length is that of one head, or of all of them
            x = rms_norm(x.flatten(2).unflatten(2, (-1, len(norm_weight))), norm_weight, eps).reshape(x.shape)
        return x.clone(memory_format=torch.contiguous_format) if rope is None else apply_rotary_emb(x, rope)

    q, k, v = (qkv if bias is None else qkv + bias).unflatten(-1, (sum(head_counts), -1)).split(head_counts, 2)
    return transform_heads(q, q_norm, rope), transform_heads(k, k_norm, rope), transform_heads(v)


def prepare_qkv_for_inference(
    qkv: Tensor,
    head_counts: HeadCounts,
    rope: Tensor | None,
    bias: Tensor | None,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values of `prepare_qkv` as views. Without QK-norm, q and k rotate together, in half the kernels."""
    if rope is None or q_norm is not None:
        return prepare_qkv(qkv, head_counts, rope, bias, q_norm, k_norm, eps)
    heads = (qkv if bias is None else qkv + bias).view(*qkv.shape[:2], sum(head_counts), -1)
    qk, v = heads.split_with_sizes([sum(head_counts[:2]), head_counts[2]], 2)
    q, k = apply_rotary_emb(qk, rope).split_with_sizes(head_counts[:2], 2)
    return q, k, v


def add_normalized(residual: Tensor, x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
    """Return `residual + rms_norm(x)`, the residual connection of a post-norm block."""
    return residual + rms_norm(x, norm_weight, eps)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` without `F.linear`, which ZeRO-3 monkey-patches."""
    return x @ weight.T


def linear_for_inference(x: Tensor, weight: Tensor) -> Tensor:
    """Return `linear(x, weight)`. For few rows on a CPU, it is a batched product with tiles of `weight`.

    BLAS may use one thread for one row, and repacks the whole weight for several. Tiles are up to twice as fast.
    """
    (out_features, in_features), row_count = weight.shape, x.numel() // weight.size(1)
    is_tileable = x.is_cpu and x.dtype == torch.float32 and out_features % _TILE_SIZE == 0
    if not is_tileable or row_count > _MAX_TILED_ROW_COUNT or out_features * in_features < _MIN_TILED_WEIGHT_COUNT:
        return linear(x, weight)
    tile_count = gcd(out_features, torch.get_num_threads()) if row_count <= 2 else out_features // _TILE_SIZE
    tiles, rows = weight.reshape(tile_count, -1, in_features), x.reshape(row_count, -1).expand(tile_count, -1, -1)
    return torch.bmm(rows, tiles.mT).transpose(0, 1).reshape(*x.shape[:-1], out_features)


class Operators(NamedTuple):
    """The implementations of the operations that `apply_block` calls. A `norm_weight` of None omits the norm."""

    linear: LinearFn
    norm_linear: Callable[[Tensor, Tensor | None, float, Tensor], Tensor]  # (x, norm_weight, eps, weight)
    norm_mlp: Callable[[Tensor, Tensor | None, float, Tensor, Tensor], Tensor]  # (x, norm_weight, eps, gate_up, down)
    prepare_qkv: Callable[..., tuple[Tensor, Tensor, Tensor]] = prepare_qkv
    add_normalized: Callable[[Tensor, Tensor, Tensor, float], Tensor] = add_normalized


def make_operators(linear_fn: LinearFn = linear) -> Operators:
    """Return eager operators that compute every projection with `linear_fn`."""

    def apply_norm_linear(x: Tensor, norm_weight: Tensor | None, eps: float, weight: Tensor) -> Tensor:
        return linear_fn(x if norm_weight is None else rms_norm(x, norm_weight, eps), weight)

    def apply_norm_mlp(x: Tensor, norm_weight: Tensor | None, eps: float, gate_up: Tensor, down: Tensor) -> Tensor:
        return linear_fn(apply_swiglu(apply_norm_linear(x, norm_weight, eps, gate_up)), down)

    return Operators(linear_fn, apply_norm_linear, apply_norm_mlp)


INFERENCE_OPERATORS = make_operators(linear_for_inference)._replace(prepare_qkv=prepare_qkv_for_inference)
