"""The tables and the chart."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.cases import Case
from benchmarks.measure import FLOOR, OURS, PLAIN, TORCH, Figures
from benchmarks.models.parts import Model

Results = list[tuple[Case, dict[str, Figures]]]
ModelResults = list[tuple[Model, dict[str, Figures]]]


def table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def _by_name(results: Results | ModelResults) -> dict[str, list[dict[str, Figures]]]:
    groups: dict[str, list[dict[str, Figures]]] = {}
    for case, figures in results:
        groups.setdefault(case.op if isinstance(case, Case) else case.name, []).append(figures)
    return groups


def _ratio(shapes: list[dict[str, Figures]], slower: str, faster: str) -> float:
    return statistics.geometric_mean(shape[slower].both / shape[faster].both for shape in shapes)


def _has_torch(shapes: list[dict[str, Figures]]) -> bool:
    return all(TORCH in shape for shape in shapes)


def progress(case: Any, figures: dict[str, Figures]) -> str:
    times = "  ".join(f"{name} {figures[name].both * 1e3:.3f}" for name in sorted(figures))
    return f"{case.title}: {_ratio([figures], PLAIN, OURS):.2f}x  ({times} ms)"


def summary(results: Results) -> str:
    """Forward plus backward, as geometric means over each op's shapes."""
    rows = []
    for op, shapes in _by_name(results).items():
        rows.append(
            [
                f"`{op}`",
                f"{_ratio(shapes, PLAIN, OURS):.2f}x",
                f"{_ratio(shapes, TORCH, OURS):.2f}x" if _has_torch(shapes) else "",
                f"{_ratio(shapes, OURS, FLOOR):.1f}",
                f"{_ratio(shapes, PLAIN, FLOOR):.1f}",
            ]
        )
    headings = ["Op", "Over plain JAX", "Over PyTorch", "Floors", "Plain JAX's floors"]
    return table(headings, rows)


def details(results: Results) -> str:
    def times(figures: Figures | None) -> str:
        return f"{figures.forward * 1e3:.3g} / {figures.both * 1e3:.3g}" if figures else ""

    rows = [
        [
            f"`{case.op}`",
            case.label,
            f"{_ratio([figures], PLAIN, OURS):.2f}x",
            *(times(figures.get(name)) for name in (OURS, PLAIN, TORCH, FLOOR)),
            f"{figures[OURS].compile:.2f} / {figures[PLAIN].compile:.2f}",
            f"{figures[OURS].temporary / 1e6:.1f} / {figures[PLAIN].temporary / 1e6:.1f}",
        ]
        for case, figures in results
    ]
    headings = [
        "Op",
        "Shape",
        "Speed-up",
        OURS,
        PLAIN,
        TORCH,
        FLOOR,
        "Compile (s)",
        "Temporary (MB)",
    ]
    legend = (
        "Times are in ms, as forward / forward plus backward. Compile time and temporary memory,\n"
        "the kernels' own included, are for forward plus backward, as jaxops / plain JAX."
    )
    return f"{legend}\n\n{table(headings, rows)}"


def models(results: ModelResults) -> str:
    rows = []
    for model, figures in results:
        pair = figures[OURS], figures[PLAIN]
        rows.append(
            [
                model.title,
                f"{_ratio([figures], PLAIN, OURS):.2f}x",
                " / ".join(f"{each.both * 1e3:.4g}" for each in pair),
                " / ".join(f"{each.compile:.2f}" for each in pair),
                " / ".join(f"{each.temporary / 1e6:.1f}" for each in pair),
            ]
        )
    headings = ["Model", "Speed-up", "Step (ms)", "Compile (s)", "Temporary (MB)"]
    return f"Pairs are jaxops / plain JAX.\n\n{table(headings, rows)}"


def _draw_bars(axes: Any, ratios: list[float], color: str, label: str) -> None:
    """The figures stand in a column beside the bars, where nothing can cover them."""
    axes.barh(range(len(ratios)), ratios, color=color, label=OURS)
    axes.axvline(1, color="black", linewidth=1, label=PLAIN)
    for row, ratio in enumerate(ratios):
        axes.text(1.02, row, f"{ratio:.2f}x", transform=axes.get_yaxis_transform(), va="center")
    axes.set_xlabel(label)
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)


def draw_chart(results: Results | ModelResults, device: str, path: Path) -> None:
    """Speed, and for whole models their temporary memory too."""
    from matplotlib.figure import Figure

    groups = sorted(_by_name(results).items(), key=lambda item: _ratio(item[1], PLAIN, OURS))
    has_memory = isinstance(results[0][0], Model)
    figure = Figure(figsize=(9, 1.3 + 0.27 * len(groups)), layout="constrained")
    speed, *others = figure.subplots(1, 1 + has_memory, sharey=True, squeeze=False)[0]
    speed_ups = [_ratio(shapes, PLAIN, OURS) for _, shapes in groups]
    _draw_bars(speed, speed_ups, "#2a6f97", "Speed over plain JAX (higher is better)")
    for memory in others:
        shares = [each[OURS].temporary / max(each[PLAIN].temporary, 1) for _, (each, *_) in groups]
        _draw_bars(memory, shares, "#6a994e", "Temporary memory over plain JAX (lower is better)")
    rivals = [(_ratio(s, PLAIN, TORCH), i) for i, (_, s) in enumerate(groups) if _has_torch(s)]
    if rivals:
        ratios, rows = zip(*rivals, strict=True)
        speed.scatter(ratios, rows, color="#f4a261", s=22, zorder=3, label=TORCH)
        speed.legend(loc="lower right", frameon=False)
    speed.set_yticks(range(len(groups)), [name for name, _ in groups])
    figure.suptitle(f"Forward plus backward in float32. {device}", fontsize="medium")
    figure.savefig(path, dpi=110)
