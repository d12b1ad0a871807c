"""An op's derivatives of every order, as one multilinear form.

The form is `<grad, D^k op(x)[v1, ..., vk]>`, with a *slot* for `grad` and one for each direction.
Given all slots but one, its gradient in that *open* slot is a linear map. With one direction, that
is the tangent or the bp op. To transpose is to open another slot, and to differentiate in `x` is
to add one. The directions can change places, so every map is the tangent or the bp op under forward
mode, and each sum in it is one that a rule wrote.

An op that is linear in each of two operands, such as `gather_dot`, needs no forward mode. Its
second derivative is its first with the direction in place of the operands, on the same kernels.

The form also records each `vmap`. The gradient of a shared array stays in float32 or wider until
the examples, and any devices, have been added.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core.backends import ArrayType
from jaxops._core.dtypes import compute_dtype
from jaxops._core.paths import BatchAxes, Function, Paths
from jaxops._core.sums import guarded_sum
from jaxops._core.target import differentiating

Live = tuple[bool, ...]  # for each operand, whether a direction has an array for it


def pick(values: Iterable[Any], chosen: Iterable[bool]) -> list[Any]:
    return [value for value, is_chosen in zip(values, chosen, strict=True) if is_chosen]


def put(values: Iterable[Any], chosen: Iterable[bool], new: Iterable[Any]) -> list[Any]:
    """The inverse of `pick`: `values`, with `new` in the chosen places."""
    new = iter(new)
    return [next(new) if is_chosen else old for old, is_chosen in zip(values, chosen, strict=True)]


def widened(types: Sequence[ArrayType], is_wide: Sequence[bool]) -> list[ArrayType]:
    """`types`, with float32 for the chosen ones that are half types."""
    wide = (ArrayType(t.shape, compute_dtype(t.dtype)) for t in pick(types, is_wide))
    return put(types, is_wide, wide)


def derivative_along(function: Function, moves: Sequence[bool]) -> Function:
    """The derivative of `function`. It takes its arguments, and then a tangent for each that moves.

    `moves` may end before the arguments do.
    """

    def derivative(*args: Array, **options: Any) -> Sequence[Array]:
        args, direction = args[: -sum(moves)], args[-sum(moves) :]
        chosen = [*moves, *[False] * (len(args) - len(moves))]

        def moved(*xs: Array) -> Sequence[Array]:
            return function(*put(args, chosen, xs), **options)

        with differentiating():
            return jax.jvp(moved, pick(args, chosen), list(direction))[1]

    return derivative


def substituting(function: Function, moves: Sequence[bool]) -> Function:
    """As `derivative_along`, for the results that are linear in one of the arguments that move."""

    def derivative(*args: Array, **options: Any) -> Sequence[Array]:
        args, direction = args[: -sum(moves)], args[-sum(moves) :]
        chosen = [*moves, *[False] * (len(args) - len(moves))]
        return function(*put(args, chosen, direction), **options)

    return derivative


class Rules(Protocol):
    """An op's linear maps. They take the *fixed* arrays, and then those of each given slot."""

    operand_types: list[ArrayType]
    n_forgotten: int  # the operands that the fixed arrays start without. The residuals follow.
    tables: tuple[int, ...]  # the operands that have a `shared_pull`
    sums_tables_together: bool
    skips_unused_outputs: bool

    def without_saved_gradients(
        self, args: Sequence[Any], tables: Collection[int]
    ) -> list[Any]: ...

    def push(self, directions: Sequence[Live], types: Sequence[ArrayType]) -> Paths: ...

    def pull(
        self, live: Live, directions: Sequence[Live], is_wide: Live, unused: Live
    ) -> Paths: ...

    def shared_pull(
        self, tables: Sequence[int], directions: Sequence[Live], is_wide: Live, unused: Live
    ) -> Paths: ...


class Slot(NamedTuple):
    types: tuple[ArrayType, ...]
    live: Live  # empty for `grad`
    axes: tuple[BatchAxes, ...]  # under each `vmap`, the innermost first


@dataclasses.dataclass(frozen=True, repr=False)
class Form:
    rules: Rules
    slots: tuple[Slot, ...]  # `grad` first
    open: int
    fixed_axes: tuple[BatchAxes, ...] = ()
    unused: Live = ()  # which arrays of `grad` are known to be zeros, if the rules care

    @classmethod
    def first_order(
        cls, rules: Rules, grad_types: Sequence[ArrayType], live: Sequence[bool], is_bp: bool
    ) -> Self:
        direction = Slot(tuple(pick(rules.operand_types, live)), tuple(live), ())
        return cls(rules, (Slot(tuple(grad_types), (), ()), direction), int(is_bp))

    def __repr__(self) -> str:
        return f"order {len(self.slots) - 1}"

    @property
    def given(self) -> dict[int, Slot]:
        return {index: slot for index, slot in enumerate(self.slots) if index != self.open}

    def split(self, args: Sequence[Any]) -> tuple[list[Any], dict[int, list[Any]]]:
        """Something for each argument, as that for the fixed arrays and that for each slot."""
        n_fixed = len(args) - sum(len(slot.types) for slot in self.given.values())
        rest = iter(args[n_fixed:])
        slots = {index: [next(rest) for _ in slot.types] for index, slot in self.given.items()}
        return list(args[:n_fixed]), slots

    def opened(self, index: int, zeros: Sequence[bool] = ()) -> Self:
        """`zeros` says which arrays of the slot that was open are now given as zeros."""
        is_of_grad = self.open == 0 and self.rules.skips_unused_outputs
        unused = tuple(zeros) if is_of_grad else self.unused
        return dataclasses.replace(self, open=index, unused=unused if index else ())

    def unrounded(self) -> Self:
        """With float32 for the half types of the open slot."""
        types = self.slots[self.open].types
        slots = list(self.slots)
        slots[self.open] = slots[self.open]._replace(
            types=tuple(widened(types, [True] * len(types)))
        )
        return dataclasses.replace(self, slots=tuple(slots))

    def differentiated(self, moves: Sequence[bool]) -> Self:
        """With one more direction, in the operands among the fixed arrays that `moves` names."""
        live = (False,) * self.rules.n_forgotten + tuple(moves)
        axes = tuple(tuple(pick(each[: len(moves)], moves)) for each in self.fixed_axes)
        direction = Slot(tuple(pick(self.rules.operand_types, live)), live, axes)
        return dataclasses.replace(self, slots=(*self.slots, direction))

    def vmap(self, axes: BatchAxes) -> Self:
        fixed, given = self.split(axes)
        slots = tuple(
            slot._replace(axes=(*slot.axes, tuple(given.get(index, [0] * len(slot.types)))))
            for index, slot in enumerate(self.slots)
        )
        return dataclasses.replace(self, slots=slots, fixed_axes=(*self.fixed_axes, tuple(fixed)))

    @property
    def _levels(self) -> list[BatchAxes]:
        """The axes of all the arguments, under each `vmap`."""
        each = zip(self.fixed_axes, *(slot.axes for slot in self.given.values()), strict=True)
        return [tuple(itertools.chain(*axes)) for axes in each]

    @property
    def shared_tables(self) -> list[int]:
        """Those whose gradients the bp op sums over the examples in its own rule."""
        return list(filter(self.opened(1)._rank_of_shared_gradient, self.rules.tables))

    @property
    def paths(self) -> Paths:
        """The map to the open slot. What a `vmap` shares there is summed over its examples."""
        return _paths_of(self)

    def _build_paths(self) -> Paths:
        result, levels = self.slots[self.open], self._levels
        # For each result, the axes to sum: the outermost `vmap` has axis 0.
        summed = [
            [axis for axis, at in enumerate(result.axes[::-1]) if at[index] is None]
            for index in range(len(result.types))
        ]
        ranks = {table: self._rank_of_shared_gradient(table) for table in self.rules.tables}
        places = {table: sum(result.live[:table]) for table in ranks if ranks[table]}
        for table, place in places.items():
            del summed[place][-ranks[table] :]
        # An example's share is not rounded to a half type before it is added.
        is_wide = tuple(map(bool, summed))
        directions = [slot.live for slot in self.given.values() if slot.live]
        if self.open:
            single = self.rules.pull(result.live, directions, is_wide, self.unused)
        else:
            single = self.rules.push(directions, widened(result.types, is_wide))
        each = functools.reduce(Paths.vmap, levels, single)
        together = self.rules.sums_tables_together
        for _, group in itertools.groupby(places, ranks.get if together else None):
            tables = list(group)
            own, rank = [places[table] for table in tables], ranks[tables[0]]
            are_wide = tuple(is_wide[place] for place in own)
            shared = self.rules.shared_pull(tables, directions, are_wide, self.unused)
            for axes in levels[:rank]:
                shared = shared.map(functools.partial(_on_batch, axes, self._tables(), tables))
            shared = functools.reduce(Paths.vmap, levels[rank:], shared)
            each = each.map(functools.partial(_replacing, own), shared)
        return each.map(functools.partial(_summing, summed)).rounded_to(result.types)

    def _tables(self) -> list[int | None]:
        """For each argument under `vmap`, the table that it is, or is a direction in."""
        operands = range(len(self.rules.operand_types))
        places: list[int | None] = [*operands[self.rules.n_forgotten :]]
        places += [None] * (len(self.fixed_axes[0]) - len(places))
        for slot in self.given.values():
            places += pick(operands, slot.live) if slot.live else [None] * len(slot.types)
        return [place if place in self.rules.tables else None for place in places]

    def _rank_of_shared_gradient(self, table: int) -> int:
        """Over how many of the innermost `vmap`s a rule sums the gradient of this operand.

        Take `vmap(vmap(gather, (None, 0)), (0, 0))`, whose table has an axis only in the outer
        `vmap`. The rule sums over the inner one, so the answer is 1.
        """
        result = self.slots[self.open]
        if not (self.fixed_axes and self.open and result.live[table]):
            return 0
        among_results = sum(result.live[:table])
        is_this_table = [each == table for each in self._tables()]  # for each argument

        def is_shared(result_axes: BatchAxes, argument_axes: BatchAxes) -> bool:
            is_summed = result_axes[among_results] is None
            return is_summed and all(at is None for at in pick(argument_axes, is_this_table))

        return sum(itertools.takewhile(bool, map(is_shared, result.axes, self._levels)))


# Equal forms have the same paths, so that they are traced and compiled once.
_paths_of = functools.lru_cache(maxsize=1024)(Form._build_paths)


def _on_batch(
    axes: BatchAxes, tables: Sequence[int | None], shared: Sequence[int], function: Function
) -> Function:
    """For a `shared_pull`: gives one more batch axis to all the arguments but the `shared` tables.

    Another table is not copied for each example. If they share it too, its axis has size 1.
    """
    is_plain = [table is None for table in tables]

    def run(*args: Array, rank: int = 0) -> Sequence[Array]:
        size = args[list(axes).index(0)].shape[rank]
        stack = jax.vmap(lambda *xs: xs, tuple(pick(axes, is_plain)), axis_size=size)
        for _ in range(rank):
            stack = jax.vmap(stack)
        stacked = put(args, is_plain, stack(*pick(args, is_plain)))
        for other in set(tables) - {None, *shared}:
            is_own = [table == other for table in tables]
            own = pick(zip(args, axes, strict=True), is_own)
            expanded = (jnp.expand_dims(x, rank) if at is None else x for x, at in own)
            stacked = put(stacked, is_own, jnp.broadcast_arrays(*expanded))
        return function(*stacked, rank=rank + 1)

    return run


def _replacing(places: Sequence[int], function: Function, some: Function) -> Function:
    def replaced(*args: Array) -> Sequence[Array]:
        results = list(function(*args))
        for place, result in zip(places, some(*args), strict=True):
            results[place] = result
        return results

    return replaced


def _summing(axes_of_each: Sequence[Sequence[int]], function: Function) -> Function:
    def total(y: Array, axes: Sequence[int]) -> Array:
        return guarded_sum(lambda y: y.sum(axes), y) if axes else y

    return lambda *args: list(map(total, function(*args), axes_of_each))
