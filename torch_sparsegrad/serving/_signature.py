"""What an exported program assumes of its inputs' sizes, as csrc/serving/signature.h checks it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_NUMBER, _SIZE, _ADD, _MULTIPLY, _FLOOR_DIVIDE, _MODULO, _MINIMUM, _MAXIMUM, _EQUAL, _LESS = range(
    10
)
# The formula's step for each class of expression, by its name in sympy or torch. Booleans are 0 and
# 1, so And is a minimum and Or a maximum.
_STEPS = {"Add": _ADD, "Mul": _MULTIPLY, "Equality": _EQUAL, "StrictLessThan": _LESS}
_STEPS |= {
    "FloorDiv": _FLOOR_DIVIDE,
    "CleanDiv": _FLOOR_DIVIDE,
    "Mod": _MODULO,
    "PythonMod": _MODULO,
}
_STEPS |= {"Min": _MINIMUM, "And": _MINIMUM, "Max": _MAXIMUM, "Or": _MAXIMUM}
_NOT = [_NUMBER, 0, _EQUAL, 0]


def _expression(size: Any) -> Any:
    import sympy

    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class Conditions:
    """The conditions that an exported program puts on the sizes of its first inputs, `names`.

    Construct it before the program is compiled, and call `listed` afterwards.
    """

    def __init__(self, program: Any, names: Sequence[str], has_one_example: bool) -> None:
        import sympy

        given = set(program.graph_signature.user_inputs)
        inputs = [node.meta["val"] for node in program.graph.nodes if node.name in given]
        self._own, self.others = inputs[: len(names)], inputs[len(names) :]
        self._shapes = inputs[0].fake_mode.shape_env
        self._sizes = [
            sympy.Symbol(f"{name}.shape[{dim}]", integer=True)
            for name, each in zip(names, self._own, strict=True)
            for dim in range(each.dim())
        ]
        asserted = self._shapes.deferred_runtime_asserts.values()
        self._demands = [each.expr for some in (self._shapes.guards, *asserted) for each in some]
        self._num_guards = len(self._shapes.guards)
        (output,) = program.graph.find_nodes(op="output")
        results = [node.meta["val"] for node in output.args[0]]
        self._lengths = [_expression(each.shape[0]) for each in results if each.dim()]
        self._has_one_example = has_one_example

    @staticmethod
    def is_open(traced: Tensor) -> bool:
        """Returns whether the program accepts other lengths of this input than the traced one."""
        return bool(_expression(traced.shape[0]).free_symbols)

    def listed(self) -> dict[str, Tensor]:
        """Returns each condition's formula, keyed by the condition in words.

        Call this after compiling, which may fix further sizes. Of the guards that the compiler
        adds, only equalities are kept: the others merely say that the example's sizes were not 0 or
        1.
        """
        import sympy

        later = [each.expr for each in self._shapes.guards[self._num_guards :]]
        actual = [_expression(size) for each in self._own for size in each.shape]
        pairs = list(zip(actual, self._sizes, strict=True))
        named = {value: size for value, size in reversed(pairs) if value.is_Symbol}

        def renamed(expression: Any) -> Any:
            return self._shapes.replace(expression).xreplace(named)

        guards = [*self._demands, *(each for each in later if each.is_Equality)]
        demands = [e for each in guards for e in sympy.And.make_args(sympy.to_nnf(renamed(each)))]
        lengths = list(map(renamed, self._lengths))
        self._require_any_batch(demands, lengths)
        demands = [sympy.Eq(size, renamed(value)) for value, size in pairs] + demands
        # The compiled code may divide by a result's length.
        demands.append(sympy.Or(*(each >= 1 for each in lengths)))
        kept = [e for e in demands if e.free_symbols and e.free_symbols <= set(self._sizes)]
        return {
            _in_words(each): torch.tensor(self._formula(each), device="cpu")
            for each in kept
            if not _excludes_one(each)
        }

    def _require_any_batch(self, demands: list[Any], lengths: list[Any]) -> None:
        own = [_expression(each.shape[0]) for each in self._own if each.dim()]
        fixed = [each for each in own if each.is_Integer]
        fixed += [each.lhs for each in demands if each.is_Equality and each.rhs.is_Integer]
        lengths = [*lengths, 1] if self._has_one_example else lengths
        if all(each in fixed for each in own) or any(each in fixed for each in lengths):
            raise ValueError(
                "the model fixes the size of its batch. Write x.shape[0] in place of len(x) or a "
                "number, and give example_inputs two examples or more"
            )

    def _formula(self, expression: Any) -> list[int]:
        kind, terms = type(expression).__name__, expression.args
        if expression.is_Symbol:
            return [_SIZE, self._sizes.index(expression)]
        if expression.is_Integer:
            return [_NUMBER, int(expression)]
        if kind in ("StrictGreaterThan", "LessThan"):
            kind, terms = {"LessThan": "GreaterThan"}.get(kind, "StrictLessThan"), terms[::-1]
        if kind == "Pow" and terms[1].is_Integer and terms[1] > 0:
            kind, terms = "Mul", terms[:1] * int(terms[1])
        opposite = {"Unequality": _EQUAL, "GreaterThan": _LESS}.get(kind)
        if (step := _STEPS.get(kind, opposite)) is None:
            raise ValueError(
                f"the model depends on its inputs' sizes through {expression}, which a package "
                "cannot check; use whole-number arithmetic on sizes"
            )
        first, *others = map(self._formula, terms)
        joined = first + [word for other in others for word in (*other, step, 0)]
        return joined if opposite is None else joined + _NOT


def _excludes_one(condition: Any) -> bool:
    """Returns whether a condition only says that a size is not 1, and so can be dropped.

    Tracing makes this check in order to skip work. torch ignores it too, for an input's own size.
    """
    forms = {("!=", 1), (">", 1), (">=", 2)}
    return condition.is_Relational and (condition.rel_op, condition.rhs) in forms


def _in_words(condition: Any) -> str:
    if condition.is_Relational:
        return f"{condition.lhs} {condition.rel_op} {condition.rhs}"
    return str(condition)
