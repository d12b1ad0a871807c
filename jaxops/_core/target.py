"""What a rule is being traced for, which decides the form that it takes.

Rules do not branch on their data: that stops fusion, and makes each device wait for the others.

Lowering learns the target from three thinly documented attributes of JAX: `platforms`,
`axis_context` and `lowering_parameters.for_export`. The offload, sharding and export tests would
show a change in them.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import jaxlib.version

Rule = TypeVar("Rule", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str | None  # None before lowering, and for a platform that JAX does not name
    # Whether JAX is to differentiate or transpose the rule. It must then be made of ops that allow
    # it, and recompute the residuals that have derivatives.
    is_differentiated: bool
    # Whether a kernel is being traced for a program that XLA will split over devices.
    is_partitioned: bool = False
    devices: int = 1  # over which XLA may split the rule's arrays
    examples: int = 1  # of all the `vmap`s around the rule
    is_exported: bool = False  # so that any version of XLA may compile it
    # Whether the first operand is the transpose of a stored matrix, which a loop would copy.
    is_transposed: bool = False

    @property
    def is_before_lowering(self) -> bool:
        return self.platform is None and self.is_differentiated

    @property
    def is_one_cpu(self) -> bool:
        return self.platform == "cpu" and self.devices == 1

    @property
    def is_gpu(self) -> bool:
        return self.platform in ("cuda", "rocm")

    @property
    def is_cpu_or_gpu(self) -> bool:
        """These have float64, and XLA folds the window of a `reduce_window` in order on them."""
        return self.platform == "cpu" or self.is_gpu


# Before lowering, rules are traced only for their derivatives.
_target = contextvars.ContextVar("target", default=Target(None, is_differentiated=True))  # noqa: B039


def xla_may_be_before(*version: int) -> bool:
    """Whether the compiler may be that of a jaxlib older than the `version` that mends a fault."""
    return current_target().is_exported or jaxlib.version.__version_info__ < version


def xla_may_be_from(*version: int) -> bool:
    """Whether it may be that of the `version` that brings a fault, or of a later one."""
    return current_target().is_exported or jaxlib.version.__version_info__ >= version


def current_target() -> Target:
    return _target.get()


@contextlib.contextmanager
def tracing_for(target: Target) -> Iterator[None]:
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def differentiating(is_differentiated: bool = True) -> contextlib.AbstractContextManager[None]:
    return tracing_for(dataclasses.replace(current_target(), is_differentiated=is_differentiated))


def traced_once(rule: Rule) -> Rule:
    """`jax.jit` for a part of a rule that a model's layers repeat. Keyword arguments are static."""

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def cached(target: Target, options: tuple[tuple[str, Any], ...], *arrays: Any) -> Any:
        return rule(*arrays, **dict(options))

    @functools.wraps(rule)
    def call(*arrays: Any, **options: Any) -> Any:
        return cached(current_target(), tuple(options.items()), *arrays)

    return cast(Rule, call)
