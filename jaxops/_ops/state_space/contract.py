"""The operands are x, delta, a, b and c, then the initial state and the ids, or None for each."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxops._core.backends import ArrayType, Contract
from jaxops._core.dtypes import Dtypes, compute_dtype
from jaxops._core.sharding import Spec, broadcast_spec, spec_of


class StateSpaceOptions(NamedTuple):
    return_state: bool
    dtypes: Dtypes

    @property
    def state_dtype(self) -> np.dtype:
        return compute_dtype(self.dtypes.promoted)


def state_shape(x: Any, a: Any) -> tuple[int, ...]:
    return (*x.shape[:-2], *a.shape)


def _state_spec(x: Spec) -> Spec:
    return (*x[:-2], x[-1], None)


class StateSpaceContract(Contract[StateSpaceOptions]):
    def output_type(
        self, options: StateSpaceOptions, x: ArrayType, delta: ArrayType, a: ArrayType, *_: Any
    ) -> ArrayType | list[ArrayType]:
        y = ArrayType(x.shape, options.dtypes.each[0])
        state = ArrayType(state_shape(x, a), options.state_dtype)
        return [y, state] if options.return_state else y

    def output_spec(self, options: StateSpaceOptions, x: Spec, *_: Any) -> Spec | list[Spec]:
        return [x, _state_spec(x)] if options.return_state else x

    def linear_operands(self, options: StateSpaceOptions) -> Sequence[Collection[int]]:
        return [{0, 5}, {3, 5}] + ([] if options.return_state else [{4}])

    def shard_specs(self, options: StateSpaceOptions, *operands: Array) -> list[Spec] | None:
        x = spec_of(operands[0])
        *batch, time, channels = x
        if time:
            return None
        steps, initial = (*batch, None, None), broadcast_spec(_state_spec(x), operands[5])
        return [x, x, (channels, None), steps, steps, initial, (*batch, None)]
