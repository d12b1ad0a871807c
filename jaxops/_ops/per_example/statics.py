"""Shared arguments that are not arrays. The loss is traced again whenever one has changed."""

import dataclasses
import hashlib
import pickle
import types
from collections.abc import Hashable
from typing import Any, Self

import jax

_CONSTANT = (jax.Array, jax.custom_jvp, jax.custom_vjp, types.FunctionType, type(jax.jit(abs)))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """As under `jax.vmap`, the loss may branch on its value."""

    state: object
    key: Any  # which tells apart objects that differ only in who they are
    value: Any = dataclasses.field(compare=False)
    held: Any = dataclasses.field(compare=False)  # what `state` names by address

    @classmethod
    def of(cls, value: Any) -> Self:
        digest = hashlib.sha256()
        pickler = _StatePickler(types.SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL)
        pickler.held = {}
        try:
            pickler.dump(value)
        except Exception:  # its state cannot be seen, so it counts as changed
            return cls(object(), None, value, None)
        key = value if isinstance(value, Hashable) else None
        return cls(digest.digest(), key, value, pickler.held)


class _StatePickler(pickle.Pickler):
    """Writes all that can change in an object. Functions and JAX arrays go by their address."""

    held: dict[int, Any]

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, (type, *_CONSTANT)):
            return None
        is_new = id(obj) not in self.held
        self.held[id(obj)] = obj
        return id(obj), _class_attributes(obj) if is_new and isinstance(obj, type) else None


def _class_attributes(kind: type) -> list[tuple[str, Any]]:
    """Settings are often kept in a class's own body."""
    return [
        (name, value)
        for base in kind.__mro__
        for name, value in vars(base).items()
        if not name.startswith("_") and not hasattr(value, "__get__")
    ]
