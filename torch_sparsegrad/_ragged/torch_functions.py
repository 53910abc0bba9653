"""The functions of torch that take a RaggedTensor. torch raises a TypeError for any other."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .broadcast import elementwise
from .levels import Levels, typed_if_empty

# Named one by one: torch's `pointwise` tag is also on `equal`, and on some forms of `max`.
_ELEMENTWISE = """
    abs absolute acos acosh add addcdiv addcmul alpha_dropout asin asinh atan atan2 atanh
    bernoulli bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor
    ceil celu clamp clamp_max clamp_min clip clone copysign cos cosh deg2rad detach digamma div
    divide dropout elu empty_like entr eq erf erfc erfcx erfinv exp exp2 expit expm1 fix
    float_power floor floor_divide fmax fmin fmod frac full_like gammaln gcd ge gelu greater
    greater_equal gt hardshrink hardsigmoid hardswish hardtanh heaviside hypot i0 isclose isfinite
    isinf isnan isneginf isposinf lcm ldexp le leaky_relu lerp less less_equal lgamma log log10
    log1p log2 log_ndtr logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit
    logsigmoid lt masked_fill maximum minimum mish mul multiply nan_to_num ndtr ndtri ne neg
    negative nextafter not_equal ones_like positive pow rad2deg rand_like randint_like randn_like
    reciprocal relu relu6 remainder round rrelu rsqrt rsub selu sgn sigmoid sign signbit silu sin
    sinc sinh softplus softshrink softsign sqrt square sub subtract tan tanh tanhshrink threshold
    true_divide trunc xlog1py xlogy zeros_like
    arccos arccosh arcsin arcsinh arctan arctan2 arctanh
"""


def _where(*arguments: Any, **keywords: Any) -> Any:
    if len(arguments) + len(keywords) != 3:
        return NotImplemented
    return elementwise(torch.where, arguments, keywords)


def _on_last(
    count: int, function: Callable[..., Tensor], input: Any, *rest: Any, **named: Any
) -> Any:
    """Applies a function that acts on the last `count` dimensions, which must be dense."""
    if not isinstance(input, Levels) or any(
        isinstance(x, Levels) for x in (*rest, *named.values())
    ):
        return NotImplemented
    if input.flat_values.dim() <= count:
        raise ValueError(
            f"{function.__name__} acts on the last {count} dimension(s), but the RaggedTensor has "
            f"{input.flat_values.dim() - 1} dense ones; rt[..., None] adds one"
        )
    return input._wrap(function(input.flat_values, *rest, **named), input.nested_row_splits)


def _norm(
    function: Callable[..., Tensor], input: Any, normalized_shape: Any, *rest: Any, **named: Any
) -> Any:
    return _on_last(len(normalized_shape), function, input, normalized_shape, *rest, **named)


def _along(function: Callable[..., Tensor], input: Any, dim: int, **named: Any) -> Any:
    """Applies a function that acts along one dense dimension, `dim`."""
    count = input.flat_values.dim() + len(input.nested_row_splits) - input._axis(dim)
    return _on_last(count, function, input, dim=-count, **named)


def matmul(input: Any, other: Any) -> Any:
    if isinstance(other, Tensor) and other.dim() > 2:
        raise ValueError(f"other has shape {list(other.shape)}, but must be a vector or a matrix")
    return _on_last(1, torch.matmul, input, other)


def _on_ids(function: Callable[..., Tensor], input: Any, *rest: Any, **named: Any) -> Any:
    if not isinstance(input, Levels):
        return NotImplemented
    ids = input._wrap(typed_if_empty(input.flat_values), input.nested_row_splits)
    return _on_last(0, function, ids, *rest, **named)


def _rows_by_ids(table: Tensor, ids: Any) -> Any:
    """Handles `table[ids]` for ragged ids, also with slices for the table's other dimensions."""
    ids, *rest = ids if isinstance(ids, tuple) else (ids,)
    if not isinstance(ids, Levels) or not all(isinstance(e, slice) or e is ... for e in rest):
        return NotImplemented
    if ids.flat_values.dtype in (torch.bool, torch.uint8):
        raise IndexError("a ragged mask selects from a RaggedTensor, but not from a plain tensor")
    return ids._wrap(table[(typed_if_empty(ids.flat_values), *rest)], ids.nested_row_splits)


def _softmax(input: Any, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Any:
    return (input if dtype is None else input.to(dtype)).softmax(dim)


def _kind_of(tensors: Any) -> Any:
    return next(type(each) for each in tensors if isinstance(each, Levels))


def _stack(tensors: Any, dim: int = 0) -> Any:
    return _kind_of(tensors).stack(tensors) if dim == 0 else NotImplemented


def _of_two(function: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Any:
    """Handles `max` and `min` of two tensors. Other forms are refused, as some return positions."""
    operands = [*arguments, *keywords.values()]
    if len(operands) != 2 or not all(isinstance(each, (Tensor, Levels)) for each in operands):
        return NotImplemented
    return elementwise(function, operands, {})


_HANDLERS: dict[Any, Callable[..., Any]] = {
    torch.where: _where,
    Tensor.__getitem__: _rows_by_ids,
    torch.matmul: matmul,
    functional.linear: functools.partial(_on_last, 1, functional.linear),
    functional.layer_norm: functools.partial(_norm, functional.layer_norm),
    functional.rms_norm: functools.partial(_norm, functional.rms_norm),
    functional.normalize: lambda input, dim, **named: _along(
        functional.normalize, input, dim, **named
    ),
    functional.glu: lambda input, dim: _along(functional.glu, input, dim),
    functional.embedding: functools.partial(_on_ids, functional.embedding),
    functional.one_hot: functools.partial(_on_ids, functional.one_hot),
    torch.bucketize: functools.partial(_on_last, 0, torch.bucketize),
    torch.softmax: _softmax,
    functional.softmax: _softmax,
    torch.flip: lambda input, dims: input.flip(dims),
    torch.sum: lambda input, dim: input.sum(dim),
    torch.mean: lambda input, dim: input.mean(dim),
    torch.amax: lambda input, dim: input.max(dim),
    torch.amin: lambda input, dim: input.min(dim),
    torch.cumsum: lambda input, dim: input.cumsum(dim),
    torch.cat: lambda tensors, dim=0: _kind_of(tensors).cat(tensors, dim),
    torch.stack: _stack,
    torch.max: functools.partial(_of_two, torch.maximum),
    torch.min: functools.partial(_of_two, torch.minimum),
    torch.isin: functools.partial(_on_last, 0, torch.isin),
}
_ELEMENTWISE_FUNCTIONS = {
    getattr(owner, name): None
    for owner in (torch, torch.special, functional, Tensor)
    for name in _ELEMENTWISE.split()
    if hasattr(owner, name)
}


def call(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    if keywords.get("out") is not None:
        return NotImplemented
    if function in _ELEMENTWISE_FUNCTIONS:
        return elementwise(function, arguments, keywords)
    if function in _HANDLERS:
        return _HANDLERS[function](*arguments, **keywords)
    return NotImplemented
