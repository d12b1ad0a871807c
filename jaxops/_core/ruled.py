"""The base of the families in which each op is one set of rules: reductions and scans."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from jax import Array

from jaxops._core.arguments import Arguments, ArrayLike, Operand
from jaxops._core.op import Op, Options


class Rules:
    """What a family needs to know of a reducer or a monoid."""

    keeps_integers: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False
    # (groups or along, x, x's tangent) -> the result's tangent, where `gradient` is not linear
    # in form.
    tangent: ClassVar[Callable[..., Array] | None] = None


RulesType = TypeVar("RulesType", bound=Rules)


class RuledOp(Op[Options], Generic[Options, RulesType]):
    """An op whose first operand is the data that `rules` work on."""

    def __init__(self, name: str, rules: RulesType, doc: str) -> None:
        super().__init__(name, doc)
        self.rules = rules
        self.forgets_data = rules.is_linear
        if rules.tangent is not None:
            self.tangent = self._tangent

    def checked_data(self, check: Arguments, name: str, value: ArrayLike) -> Operand:
        return (check.numbers if self.rules.keeps_integers else check.floats)(name, value)

    def push(
        self, rule: Callable[..., Array], options: Options, moved: Array, *operands: Any
    ) -> Array:
        """The output's tangent by `rule`, given that of the data."""
        raise NotImplementedError

    def _tangent(self, options: Options, tangents: Sequence[Any], *operands: Any) -> Array:
        assert self.rules.tangent is not None
        return self.push(self.rules.tangent, options, tangents[0], *operands)
