"""What defines an op: a contract, and the back ends that compute it.

Every method takes the op's options first and its operands last. An operand is an array, a list of
arrays, or None.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Literal, TypeVar, get_args

import jax
from jax import Array

from jaxops._core.dtypes import is_inexact
from jaxops._core.producers import Fusion
from jaxops._core.sharding import Spec

Options = TypeVar("Options")
ArrayType = jax.ShapeDtypeStruct
Residuals = Mapping[str, Array]
Results = tuple[Any, Residuals]  # the output is an array or a list of them
Gradients = Sequence[Any]  # as the operands, with None for those that have no gradient
Rule = Literal["forward", "backward", "tangent"]
RULES: tuple[Rule, ...] = get_args(Rule)


class Contract(Generic[Options]):
    """What all of an op's back ends agree on. By default, the output is like the first operand."""

    # The positions of the operands whose gradients `shared_gradient` gives.
    tables: tuple[int, ...] = ()
    # Whether one pass gives them all, so that `shared_gradients` should be asked for them together.
    sums_tables_together = False
    # The residuals that only one table's gradient reads, and `shared_gradient` does not. They are
    # dropped where they are not needed, or a `vmap` would hold them for each example.
    gradient_residuals: Mapping[str, int] = MappingProxyType({})
    # Whether `backward` is given None for the cotangent of an output that the loss does not use.
    skips_unused_outputs = False

    def output_type(self, options: Options, *operands: Any) -> ArrayType | list[ArrayType]:
        return operands[0]

    def residual_types(self, options: Options, *operands: Any) -> Mapping[str, ArrayType]:
        """What the forward rule saves for the backward rule, which may be another back end's.

        Residuals count as constants under differentiation. So when it is differentiated, a portable
        backward rule may use only those that are (a count) or that cancel (a shift, a scale).
        """
        return {}

    def output_spec(self, options: Options, *specs: Any) -> Spec | list[Spec]:
        """How the output is sharded on an Explicit mesh, given how the operands are."""
        return specs[0]

    def residual_specs(self, options: Options, *specs: Any) -> Mapping[str, Spec]:
        """The same for residuals. Any other is sharded as the output if it has its shape."""
        return {}

    def shard_specs(self, options: Options, *operands: Any) -> Sequence[Spec] | None:
        """How to shard the operands so that each device can run the op on its own part.

        An empty spec is for a whole operand. None says that one of the op's own axes is sharded.
        """
        return None

    def compares_with_residuals(self, options: Options) -> bool:
        """Whether a derivative hangs on the last bit of an operand's distance from a residual.

        The operands of a differentiated call are then computed once, for all its rules.
        """
        return False

    def is_linear(self, options: Options) -> bool:
        """Whether the backward rules need only the type of the first operand, as with a sum.

        They are then given zeros for it, and the data need not be held until the backward pass.
        """
        return False

    def linear_operands(self, options: Options) -> Sequence[Collection[int]]:
        """Each set of operands, by position, in which `jax.linear_transpose` may take the op."""
        return [{0}] if self.is_linear(options) else []


class Backend(Generic[Options]):
    """The rules of an op. What they return is cast to the dtypes that are due."""

    def forward(self, options: Options, *operands: Any) -> Results:
        """The output, and at least the residuals that the contract names."""
        raise NotImplementedError

    def backward(
        self, options: Options, grad: Any, residuals: Residuals, *operands: Any
    ) -> Gradients:
        raise NotImplementedError

    def shared_gradient(
        self,
        options: Options,
        table: int,
        rank: int,
        grad: Any,
        residuals: Residuals,
        *operands: Any,
    ) -> Array:
        """The gradient of the operand at `table`, summed over a batch that shares it.

        All the other arrays have `rank` leading axes. In another table, some may have size 1.
        """
        raise NotImplementedError

    def shared_gradients(
        self, options: Options, tables: Sequence[int], rank: int, *arrays: Any
    ) -> list[Array]:
        """For several tables, which only a contract that `sums_tables_together` asks for."""
        return [self.shared_gradient(options, table, rank, *arrays) for table in tables]

    def tangent(self, options: Options, tangents: Sequence[Any], *operands: Any) -> Any:
        """The output's tangent, or None to transpose the portable `backward`.

        That must then be linear in form. None among the `tangents` stands for zeros.
        """
        return None


class Portable(Backend[Options]):
    """Rules in plain `lax`, which run on any platform and can be differentiated again."""

    # Set where XLA and `jax.checkpoint` should see the rules themselves, as with a matmul.
    transparent = False
    # Set where the rules loop over the first operand, a matrix, or save a `with_spare` residual.
    # Lowering then looks at what made their arguments.
    follows_producers = False

    def fusion(self, options: Options) -> Fusion | None:
        """For which operands these rules are taken over a kernel, since XLA fuses them in."""
        return None

    def rereading_rules(self, options: Options) -> Collection[Rule]:
        """Those whose passes must all see the same operands, which are then computed once."""
        return ()


class Kernel(Backend[Options]):
    """Rules that call compiled code for one platform. They are never given integer data."""

    def load_failure(self) -> str | None:
        """Load the compiled code, once. Returns why that failed, or None."""
        raise NotImplementedError

    def supports(self, options: Options, *operands: Any) -> bool:
        return True

    def rules(self, options: Options) -> Collection[Rule]:
        """Those that it has. The portable path serves for any other."""
        return "forward", "backward"

    def is_faster(self, options: Options, *operands: Any) -> bool:
        """Whether it beats the portable path here, so that `implementation=None` takes it."""
        return True

    def partitions(self, options: Options, *operands: Any) -> bool:
        """Whether XLA can split its calls over devices, whichever other axes are sharded."""
        return False


@dataclasses.dataclass(frozen=True)
class Definition(Generic[Options]):
    contract: Contract[Options]
    portable: Portable[Options]
    # By platform, as JAX's lowering names them: "cpu", "cuda", "rocm" or "tpu".
    kernels: Mapping[str, Kernel[Options]] = dataclasses.field(default_factory=dict)

    def kernels_for(
        self, options: Options, operands: Sequence[Any], implementation: str | None
    ) -> dict[str, Kernel[Options]]:
        """The part of the table that this call may use."""
        if implementation == "xla" or not is_inexact(jax.tree.leaves(operands)[0]):
            return {}
        return {
            platform: kernel
            for platform, kernel in self.kernels.items()
            if kernel.supports(options, *operands)
            and (implementation == "native" or kernel.is_faster(options, *operands))
        }
