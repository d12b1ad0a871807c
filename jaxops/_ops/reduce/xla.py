"""The portable path of the reductions. The arithmetic is in `_numerics/reducers.py`."""

from collections.abc import Collection, Sequence
from typing import Any

from jax import Array

from jaxops._core.backends import RULES, Gradients, Portable, Residuals, Results, Rule
from jaxops._core.dtypes import upcast
from jaxops._core.producers import Fusion
from jaxops._ops.reduce.contract import ReductionOptions


class PortableReduction(Portable[ReductionOptions]):
    def fusion(self, options: ReductionOptions) -> Fusion | None:
        return options.reducer.fusion

    def rereading_rules(self, options: ReductionOptions) -> Collection[Rule]:
        return RULES if options.reducer.splits else ()

    def forward(self, options: ReductionOptions, x: Array, mask: Array | None) -> Results:
        results = options.reducer.forward(options.slices(x, mask), options.reducer.upcast(x))
        return results["value"], results

    def backward(
        self,
        options: ReductionOptions,
        grad: Array,
        residuals: Residuals,
        x: Array,
        mask: Array | None,
    ) -> Gradients:
        slices, reducer = options.slices(x, mask), options.reducer
        dx = reducer.backward(slices, slices.keep(reducer.upcast(x)), upcast(grad), residuals)
        return slices.keep(dx), None

    def tangent(
        self, options: ReductionOptions, tangents: Sequence[Any], x: Array, mask: Array | None
    ) -> Array | None:
        if options.reducer.tangent is None:
            return None
        return options.reducer.tangent(options.slices(x, mask), upcast(x), upcast(tangents[0]))
