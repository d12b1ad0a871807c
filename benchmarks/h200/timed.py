"""Times the model's cases on a real GPU, and prints the modelled times beside them.

Those are from `modelled.json`, so the GPU's machine needs no compiler.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks.h200.cases import MODELLED, Case, all_cases
from benchmarks.report import table

_QUEUED, _ROUNDS = 20, 3


def _microseconds(function: Callable[..., Any], arrays: Sequence[Any], queued: int) -> float:
    """Calls are queued, since waiting for one takes longer than a scan does."""
    compiled = jax.jit(function).lower(*arrays).compile()
    rounds = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        for _ in range(queued):
            results = compiled(*arrays)
        jax.block_until_ready(results)
        rounds.append((time.perf_counter() - start) / queued)
    return min(rounds) * 1e6


def _row(case: Case, modelled: float, queued: int, with_portable: bool) -> list[str]:
    arrays = jax.device_put(case.arrays())
    kernel = _microseconds(case.function(), arrays, queued)
    row = [str(case), f"{modelled:.0f}", f"{kernel:.0f}", f"{kernel / modelled:.2f}", ""]
    if with_portable:
        row[-1] = f"{_microseconds(case.function(implementation='xla'), arrays, queued):.0f}"
    print(*row, sep="  ", flush=True)  # in case the time runs out
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="two cases, on any device")
    is_rehearsal = parser.parse_args().rehearse
    modelled, cases = json.loads(MODELLED.read_text()), list(all_cases())
    # The portable path is slow to compile, so it is timed only for the usual shapes.
    rows = [
        _row(case, modelled[str(case)], 1 if is_rehearsal else _QUEUED, case.shape[0] in (4, 8))
        for case in (cases[1:3] if is_rehearsal else cases[::-1])
    ]
    print(table(["Case", "Modelled (µs)", "Measured (µs)", "Ratio", "Portable path (µs)"], rows))


if __name__ == "__main__":
    main()
