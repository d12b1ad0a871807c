"""Runs a JAX function as a GPU would: its kernels' launches, and XLA's own around them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from benchmarks.h200.blocks import run_block
from benchmarks.h200.launches import Launch, launches_of
from benchmarks.h200.timing import Estimate, estimate, of_xla_launch
from jaxops._core.paths import rounding
from jaxops._core.target import Target, tracing_for

_VIEWS = "reshape", "squeeze", "broadcast_in_dim", "jaxops_pin"


class _Value(NamedTuple):
    array: Any
    sources: dict[int, int]  # the bytes of each array in memory that it comes from
    is_stored: bool

    @staticmethod
    def stored(array: Any) -> "_Value":
        return _Value(array, {id(array): np.asarray(array).nbytes}, True)


def _moves_nothing(eqn: JaxprEqn, operands: Sequence[_Value]) -> bool:
    source, result = eqn.invars[0].aval if operands else None, eqn.outvars[0].aval
    name, last = eqn.primitive.name, eqn.invars[-1:]
    is_minus_zero = name == "sub" and isinstance(last[0], Literal) and last[0].val == 0
    return is_minus_zero or (name in _VIEWS and source.size == result.size)  # type: ignore[union-attr, attr-defined]


class _Program:
    """XLA is taken to compute each operand of a kernel, and each result, in one launch."""

    def __init__(self, on_launch: Callable[[Launch], None], blank: int) -> None:
        self.on_launch, self.blank = on_launch, blank
        self.xla_launches: list[int] = []  # the bytes that each moves

    def call(self, function: Callable[..., Any], arrays: Sequence[Any]) -> list[np.ndarray]:
        jaxpr = jax.make_jaxpr(function)(*arrays)
        with jax.enable_x64():  # as when a rule is lowered
            results = self._run(jaxpr, list(map(_Value.stored, arrays)))
        return list(map(self._in_memory, results))

    def _in_memory(self, value: _Value) -> np.ndarray:
        array = np.ascontiguousarray(value.array)
        if not value.is_stored:
            self.xla_launches.append(array.nbytes + sum(value.sources.values()))
        return array

    def _run(self, closed: ClosedJaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        jaxpr, given = closed.jaxpr, [*map(_Value.stored, closed.consts), *arguments]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atom: Any) -> _Value:
            return _Value(atom.val, {}, False) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            results = self._apply(eqn, list(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: JaxprEqn, operands: list[_Value]) -> list[_Value]:
        name, arrays = eqn.primitive.name, [x.array for x in operands]
        if name == "jit":
            return self._run(eqn.params["jaxpr"], operands)
        if name == "jaxops_kernel":
            return self._call_kernel(eqn.params["call"], operands)
        if "paths" in eqn.params:
            function = eqn.params["paths"].kernels["cuda"].function
            with tracing_for(Target("cuda", is_differentiated=False)):
                jaxpr = jax.make_jaxpr(rounding(function, [x.aval for x in eqn.outvars]))(*arrays)
            return self._run(jaxpr, operands)
        results = eqn.primitive.bind(*arrays, **eqn.params)
        sources = {key: size for x in operands for key, size in x.sources.items()}
        is_stored = _moves_nothing(eqn, operands) and operands[0].is_stored
        results = results if eqn.primitive.multiple_results else [results]
        return [_Value(x, sources, is_stored) for x in results]

    def _call_kernel(self, call: Any, operands: Sequence[_Value]) -> list[_Value]:
        named = dict(zip(call.operands, map(self._in_memory, operands), strict=True))
        results = {name: np.empty(each.shape, each.dtype) for name, each in call.results}
        for x in results.values():
            x.view(np.uint8).fill(self.blank)
        for launch in launches_of(call.name, named, results, dict(call.options)):
            self.on_launch(launch)
        return list(map(_Value.stored, results.values()))


def estimates_of(function: Callable[..., Any], arrays: Sequence[Any]) -> list[tuple[str, Estimate]]:
    """One for each launch. Only one block of each runs, so what the others would write is zero."""
    estimates = []
    program = _Program(lambda launch: estimates.append((launch.name, estimate(launch))), 0)
    program.call(function, arrays)
    return estimates + [("XLA", of_xla_launch(size)) for size in program.xla_launches]


def results_of(
    function: Callable[..., Any], arrays: Sequence[Any], launched: set[str]
) -> list[np.ndarray]:
    """From every block of every launch, whose names are added to `launched`."""

    def run_all(launch: Launch) -> None:
        launched.add(launch.name)
        for block in range(launch.blocks):
            run_block(launch, block)

    return _Program(run_all, 0xFF).call(function, arrays)
