"""The twelve models as bars of time, relative to torch.compile's, in SVG."""

import math
from collections.abc import Iterator
from html import escape
from pathlib import Path
from statistics import geometric_mean

from benchmarks.results import Results
from benchmarks.targets import compare
from benchmarks.workloads import TITLES

_COLOURS = {"opencl": "#0072b2", "vulkan-direct": "#e69f00"}
#: In pixels: the labels' column, the longest bar, the heading, a row and a bar.
_LEFT, _SPAN, _TOP, _ROW, _BAR = 220, 440, 74, 28, 11


def _ratios(results: Results) -> dict[str, dict[str, float]]:
    """By title and backend. A backend's mean is given only if it has every row."""
    rows: dict[str, dict[str, float]] = {}
    for name, title in TITLES.items():
        figures = {backend: compare(results, name, [backend], "torch.compile", "wall") for backend in _COLOURS}
        rows[title] = {backend: x.value for backend, x in figures.items() if x and math.isfinite(x.value)}
    complete = [backend for backend in _COLOURS if all(backend in row for row in rows.values())]
    means = {backend: geometric_mean(row[backend] for row in rows.values()) for backend in complete}
    return {title: row for title, row in (rows | {"Geometric mean": means}).items() if row}


def _elements(rows: dict[str, dict[str, float]], heading: str) -> Iterator[str]:
    scale = _SPAN / max(1.25, *(ratio for row in rows.values() for ratio in row.values()))
    width, bottom, level = _LEFT + _SPAN + 50, _TOP + _ROW * len(rows), _LEFT + scale
    size = f'width="{width}" height="{bottom + 8}" viewBox="0 0 {width} {bottom + 8}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield f'<text x="10" y="20" font-size="14" font-weight="bold">{escape(heading)}</text>'
    yield '<text x="10" y="42">Shorter is faster.</text>'
    for place, (backend, colour) in enumerate(_COLOURS.items()):
        x = _LEFT + 90 * place
        yield f'<rect x="{x}" y="32" width="11" height="11" fill="{colour}"/><text x="{x + 16}" y="42">{backend}</text>'
    yield f'<path d="M{level:.0f} {_TOP - 6}V{bottom}" stroke="#888" stroke-dasharray="4 3"/>'
    yield f'<text x="{level:.0f}" y="{_TOP - 11}" text-anchor="middle">torch.compile</text>'
    for line, (title, row) in enumerate(rows.items()):
        top, weight = _TOP + _ROW * line, ' font-weight="bold"' * (title not in TITLES.values())
        yield f'<text x="{_LEFT - 8}" y="{top + _BAR + 4}" text-anchor="end"{weight}>{title}</text>'
        for place, (backend, colour) in enumerate(_COLOURS.items()):
            if backend in row:
                y, length = top + _BAR * place, round(row[backend] * scale)
                bar = f'<rect x="{_LEFT}" y="{y}" width="{length}" height="{_BAR - 1}" fill="{colour}"/>'
                yield f'{bar}<text x="{_LEFT + length + 4}" y="{y + 9}" font-size="10">{row[backend]:.2f}</text>'
    yield "</svg>"


def draw(results: Results, path: Path) -> None:
    if not (rows := _ratios(results)):
        raise ValueError("these results have no model on both a backend and torch.compile. Pass --chart none")
    device = next(row.device for row in results.rows if row.engine == "torch.compile" and row.status == "ok")
    heading = f"Time relative to torch.compile: float16, {device}" + ", scaled down" * results.tiny
    path.write_text("\n".join(_elements(rows, heading)) + "\n", encoding="utf-8")
