"""The twelve models as bars of time, relative to torch.compile's, in SVG."""

import math
from pathlib import Path
from statistics import geometric_mean

from benchmarks.results import Results
from benchmarks.targets import compare
from benchmarks.workloads import TITLES

_COLOURS = {"opencl": "#0072b2", "vulkan-direct": "#e69f00"}
#: Of a bar, where rows are 1 apart.
_THICKNESS = 0.4


def _ratios(results: Results) -> dict[str, dict[str, float]]:
    """By title and backend. A backend's mean is given only if it has every row."""
    rows: dict[str, dict[str, float]] = {}
    for name, title in TITLES.items():
        figures = {backend: compare(results, name, [backend], "torch.compile", "wall") for backend in _COLOURS}
        rows[title] = {backend: x.value for backend, x in figures.items() if x and math.isfinite(x.value)}
    complete = [backend for backend in _COLOURS if all(backend in row for row in rows.values())]
    means = {backend: geometric_mean(row[backend] for row in rows.values()) for backend in complete}
    return {title: row for title, row in (rows | {"Geometric mean": means}).items() if row}


def draw(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    if not (rows := _ratios(results)):
        raise ValueError("these results have no model on both a backend and torch.compile. Pass --chart none")
    device = next(row.device for row in results.rows if row.engine == "torch.compile" and row.status == "ok")
    heading = f"Time relative to torch.compile: float16, {device}" + ", scaled down" * results.tiny

    figure = Figure(figsize=(8, 1.2 + 0.35 * len(rows)), layout="constrained")
    figure.suptitle(heading, fontweight="bold")
    axes = figure.subplots()
    for number, (backend, colour) in enumerate(_COLOURS.items()):
        offset = (number - 0.5) * _THICKNESS
        ratios = {line + offset: row[backend] for line, row in enumerate(rows.values()) if backend in row}
        bars = axes.barh(list(ratios), list(ratios.values()), _THICKNESS, color=colour, label=backend)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="grey", linestyle="--", zorder=0, label="torch.compile")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("Shorter is faster")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tileweld"}):
        figure.savefig(path, format="svg", metadata={"Date": None})
