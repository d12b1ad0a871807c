"""Models the CUDA kernels' times on an H200, forward plus backward. It needs no GPU.

It needs nvcc, cuobjdump and nvdisasm on the PATH, and keeps what it compiles in build/h200.
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import jax

from benchmarks.h200 import calibration
from benchmarks.h200.cases import MODELLED, OPS, Case, all_cases
from benchmarks.h200.launches import SOURCES, library_of
from benchmarks.h200.machine_code import functions_in
from benchmarks.h200.programs import estimates_of
from benchmarks.report import table

jax.config.update("jax_platforms", "cpu")


def _explain(case: Case) -> None:
    estimates = estimates_of(case.function(), case.arrays())
    for name, each in estimates:
        title = subprocess.check_output(["c++filt", name], text=True)
        title = re.sub(r".*run_block<|>\(.*|jaxops::gpu::|\(anonymous namespace\)::|\s", "", title)
        bounds = ", ".join(f"{key} {time * 1e6:.0f}" for key, time in each.bounds.items())
        print(f"{each.seconds * 1e6:6.1f}  {title}: {bounds}")
    seconds = sum(each.seconds for _, each in estimates)
    print(f"{case}: {seconds / case.floor():.2f} floors; in microseconds, {seconds * 1e6:.1f}")


def _row(case: Case) -> list[str]:
    estimates = [each for _, each in estimates_of(case.function(), case.arrays())]
    seconds, floor = sum(each.seconds for each in estimates), case.floor()
    instructions = sum(each.instructions for each in estimates) / math.prod(case.shape)
    limit = min(case.most_seconds, case.most_floors * floor)
    figures = f"{seconds * 1e6:.0f}", f"{limit * 1e6:.0f}", f"{seconds / floor:.2f}"
    return [
        str(case),
        *figures,
        str(len(estimates)),
        f"{instructions:.0f}",
        "miss" * int(seconds > limit),
    ]


def _calibration_row(case: Case) -> list[str]:
    modelled, measured = calibration.modelled_seconds(case) * 1e6, calibration.MEASURED[case]
    is_off = round(abs(modelled / measured - 1), 2) > calibration.tolerance(case)
    return [
        str(case),
        f"{modelled:.0f}",
        str(measured),
        f"{modelled / measured:.2f}",
        "miss" * int(is_off),
    ]


def _report(
    headings: Sequence[str], row: Callable[[Case], list[str]], cases: Iterable[Case], sources: Path
) -> list[list[str]]:
    cases = list(cases)
    kernels = {f"cuda_{case.op.removeprefix('segment_')}" for case in cases}
    # Each file is compiled before the processes that would otherwise race to do so.
    with ThreadPoolExecutor(os.cpu_count() if sources == SOURCES else 1) as threads:
        list(threads.map(lambda kernel: functions_in(library_of(kernel, sources)), kernels))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as processes:
        rows = list(processes.map(row, cases[::-1]))[::-1]  # the slowest come last
    print(table([*headings, ""], rows))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs=4, metavar=("OP", "SHAPE", "AXIS", "DTYPE"))
    parser.add_argument("--only", default="", help="a pattern for the cases of the table")
    parser.add_argument("--calibration", action="store_true", help="beside measured times")
    parser.add_argument("--save", action="store_true", help=f"the times, in {MODELLED.name}")
    arguments = parser.parse_args()
    if arguments.case:
        op, shape, axis, dtype = arguments.case
        if op not in OPS:
            parser.error(f"the ops with a CUDA kernel are {', '.join(OPS)}")
        with jax.enable_x64(dtype == "float64"):
            return _explain(Case(op, tuple(map(int, shape.split("x"))), int(axis), dtype))
    cases = calibration.MEASURED if arguments.calibration else all_cases()
    chosen = (case for case in cases if re.search(arguments.only, str(case)))
    if arguments.calibration:
        headings = ["Case", "Modelled (µs)", "Measured (µs)", "Ratio"]
        rows = _report(headings, _calibration_row, chosen, calibration.timed_sources())
    else:
        headings = ["Case", "Modelled (µs)", "Limit (µs)", "Floors", "Launches", "Instructions"]
        rows = _report(headings, _row, chosen, SOURCES)
        if arguments.save:
            times = json.loads(MODELLED.read_text()) | {row[0]: int(row[1]) for row in rows}
            MODELLED.write_text(json.dumps(times, indent=1) + "\n")
    if misses := sum(bool(row[-1]) for row in rows):
        sys.exit(f"{misses} of {len(rows)} cases miss their limits")
