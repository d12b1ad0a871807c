"""Train a small classifier on the UCI handwritten digits, with five of jaxops' ops."""

import argparse
import platform
import timeit
from importlib import metadata

import jax

from jaxops._core import cpu_library
from jaxops._core.op import Implementation
from jaxops._demo import digits, model


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, got {text!r}")
    return int(text)


def _step_ms(state: model.State, data: digits.Digits, implementation: Implementation) -> float:
    def step() -> None:
        jax.block_until_ready(model.train_step(state, data, implementation))

    return 1e3 * min(timeit.repeat(step, number=1, repeat=8))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxops", description=__doc__)
    parser.add_argument("--steps", type=_count, default=150, help="Adam steps (default: 150)")
    parser.add_argument("--seed", type=_count, default=0, help="for the weights (default: 0)")
    args = parser.parse_args()

    versions = (f"{name} {metadata.version(name)}" for name in ("jaxops", "jax", "jaxlib", "numpy"))
    print(", ".join(versions) + f", Python {platform.python_version()}")
    print(f"Device: {jax.devices()[0].device_kind}")
    failure = cpu_library.load_failure()
    print(f"Native kernels: {f'not loaded ({failure})' if failure else 'loaded'}")

    training, held_out = digits.load()
    print("Data: UCI handwritten digits, by E. Alpaydin and C. Kaynak")
    print(f"Training on {len(training.labels)} images, as {len(training.image)} inked points")
    state = model.initial_state(args.seed)
    for step in range(1, args.steps + 1):
        state, loss = model.train_step(state, training, None)
        if step in (1, args.steps) or step % 10 == 0:
            print(f"  step {step:4d}/{args.steps}  loss {loss:.4f}", flush=True)

    accuracy = model.accuracy(state.parameters, held_out)
    print(f"Held-out accuracy: {accuracy:.1%} of {len(held_out.labels)} images", flush=True)
    if not failure and jax.default_backend() == "cpu":
        print(f"Step time, native kernels: {_step_ms(state, training, None):.1f} ms", flush=True)
    print(f"Step time, portable path:  {_step_ms(state, training, 'xla'):.1f} ms")
