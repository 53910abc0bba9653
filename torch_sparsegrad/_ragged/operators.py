"""Python's operators on a RaggedTensor. Each does what it does on a Tensor, or is absent."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.torch_internals import base_of
from . import torch_functions
from .broadcast import elementwise, is_operand
from .levels import Levels

Method = Callable[[Any, Any], Any]


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Any], Any]:
    return lambda self: self._wrap(function(self.flat_values), self.nested_row_splits)


def _binary(function: Method) -> Method:
    def method(self: Levels, other: Any) -> Any:
        if isinstance(other, (list, tuple)):  # `==` would otherwise compare identities
            raise TypeError(
                f"an operand is a {type(other).__name__}, but must be a number, a Tensor or "
                "ragged; RaggedTensor.from_list converts it"
            )
        return elementwise(function, (self, other), {}) if is_operand(other) else NotImplemented

    return method


def _refuse_parameter(values: Tensor) -> None:
    """Refuses `a += b` on a parameter's values, which would leave the parameter unchanged."""
    owner = base_of(values)
    is_updated = owner.requires_grad and owner.is_leaf and not torch.is_grad_enabled()
    if isinstance(owner, torch.nn.Parameter) or is_updated:
        raise RuntimeError(
            "this RaggedTensor's values are a parameter's, which an operator such as -= would "
            "leave unchanged. To update it, write rt.flat_values.copy_((rt - x).flat_values) under "
            "no_grad; for new values, write rt = rt - x"
        )


def _three_forms(function: Method) -> tuple[Method, Method, Method]:
    """Returns the methods for `a + b`, `b + a` and `a += b`, for any binary operator.

    The augmented form gives `a` new values, and writes to no existing tensor.
    """
    plain = _binary(function)

    def augmented(self: Levels, other: Any) -> Any:
        _refuse_parameter(self.flat_values)
        if (result := plain(self, other)) is NotImplemented:
            return NotImplemented
        self.flat_values, self.nested_row_splits = result.flat_values, result.nested_row_splits
        return self

    return plain, _binary(lambda mine, other: function(other, mine)), augmented


class Operators(Levels):
    __array_ufunc__ = None  # so that NumPy leaves `np.float32(2) * rt` to us

    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(torch.abs), _unary(operator.invert)

    __add__, __radd__, __iadd__ = _three_forms(operator.add)
    __sub__, __rsub__, __isub__ = _three_forms(operator.sub)
    __mul__, __rmul__, __imul__ = _three_forms(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _three_forms(operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _three_forms(operator.floordiv)
    __mod__, __rmod__, __imod__ = _three_forms(operator.mod)
    __pow__, __rpow__, __ipow__ = _three_forms(operator.pow)
    __and__, __rand__, __iand__ = _three_forms(operator.and_)
    __or__, __ror__, __ior__ = _three_forms(operator.or_)
    __xor__, __rxor__, __ixor__ = _three_forms(operator.xor)
    __lshift__, __rlshift__, __ilshift__ = _three_forms(operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _three_forms(operator.rshift)

    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)

    def __hash__(self) -> int:
        return id(self)

    def __matmul__(self, other: Any) -> Any:
        return torch_functions.matmul(self, other) if isinstance(other, Tensor) else NotImplemented

    def __bool__(self) -> bool:
        if (count := self.flat_values.numel()) != 1:
            raise RuntimeError(
                f"the truth of a RaggedTensor of {count} values is ambiguous; use len(rt), "
                "rt.flat_values.any() or rt.flat_values.all()"
            )
        return bool(self.flat_values)

    def __contains__(self, element: Any) -> bool:
        if not is_operand(element):
            raise TypeError(f"a RaggedTensor holds numbers, and not a {type(element).__name__}")
        return bool((self == element).flat_values.any())

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        return torch_functions.call(function, arguments, keywords or {})
