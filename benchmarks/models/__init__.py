"""Whole models. A step gives the gradients of the parameters, with jaxops and in plain JAX."""

from benchmarks.models import graphs, layers, molecules, rays, sequences
from benchmarks.models.parts import Model


def models() -> list[Model]:
    networks = [*graphs.models(20_000, 200_000), *molecules.models()]
    return [*networks, *sequences.models(), rays.model(8192, 500_000)]


def large_models() -> list[Model]:
    """At sizes that fill a GPU."""
    scaled = [*graphs.models(200_000, 2_000_000), *sequences.large_models()]
    return [*scaled, rays.model(65_536, 4_000_000), *layers.models()]
