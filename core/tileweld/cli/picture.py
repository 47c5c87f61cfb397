"""Draws a plan: a box for each input, group and output, in launch order, and an arrow for each tensor between them."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

from tileweld.cli.output import printable

if TYPE_CHECKING:
    from tileweld.fusion import Edge, Plan

_COLOURS = {"input": "#e3f0fc", "group": "#fff6dd", "output": "#e4f5e4"}
_MAX_OPS, _MAX_TEXT = 12, 44
_WIDTH, _LINE, _GAP, _LANE, _MARGIN = 360, 18, 34, 12, 16


@dataclass(frozen=True)
class Box:
    kind: str
    title: str
    lines: tuple[str, ...]
    tip: str = ""


@dataclass(frozen=True)
class Arrow:
    start: int
    end: int
    label: str


def _diagram(plan: Plan) -> tuple[list[Box], list[Arrow]]:
    boxes: list[Box] = []
    arrows: list[Arrow] = []
    makers: dict[Edge, int] = {}
    names = {tensor: name for name, tensor in plan.inputs.items()}

    def add(box: Box, reads: tuple[Edge, ...]) -> None:
        for tensor in reads:
            if tensor in names and tensor not in makers:  # An input goes just above its first reader.
                makers[tensor] = len(boxes)
                boxes.append(Box("input", _text(f"input {names[tensor]}"), (str(tensor.dtype),)))
        sources = (tensor for tensor in dict.fromkeys(reads) if tensor in makers)
        arrows.extend(Arrow(makers[x], len(boxes), "×".join(map(str, x.shape)) or "scalar") for x in sources)
        boxes.append(box)

    for number, group in enumerate(plan.groups):
        more = (f"and {len(group.ops) - _MAX_OPS} more",) if len(group.ops) > _MAX_OPS else ()
        lines = (*map(_text, group.ops[:_MAX_OPS]), *more)
        add(Box("group", _text(f"{number}: {group.name}"), lines, printable(group.reason)), group.reads)
        makers |= dict.fromkeys(group.writes, len(boxes) - 1)
    for name, tensor in plan.outputs.items():
        add(Box("output", _text(f"output {name}"), (str(tensor.dtype),)), (tensor,))
    return boxes, arrows


def _text(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 1] + "…"


def svg(plan: Plan) -> str:
    boxes, arrows = _diagram(plan)
    tops, bottoms, parts = [], [], []
    y = _MARGIN
    for box in boxes:
        height = _LINE * (1 + len(box.lines)) + 12
        parts += [
            f"<g><title>{escape(box.tip or box.title)}</title>",
            f'<rect x="{_MARGIN}" y="{y}" width="{_WIDTH}" height="{height}" rx="6" '
            f'fill="{_COLOURS[box.kind]}" stroke="#666"/>',
            f'<text x="{_MARGIN + 10}" y="{y + _LINE}" font-weight="bold">{escape(box.title)}</text>',
            *(
                f'<text x="{_MARGIN + 24}" y="{y + _LINE * row}">{escape(line)}</text>'
                for row, line in enumerate(box.lines, 2)
            ),
            "</g>",
        ]
        tops.append(y)
        bottoms.append(y + height)
        y += height + _GAP

    # An arrow that skips boxes runs down the right side, in the lane that has been free longest.
    lanes: list[tuple[int, int]] = []
    direct = set()
    right, middle = _MARGIN + _WIDTH, _MARGIN + _WIDTH // 3
    for arrow in sorted(arrows, key=lambda arrow: (arrow.start, arrow.end)):
        if arrow.end == arrow.start + 1 and arrow.start not in direct:
            direct.add(arrow.start)
            route = f"M{middle} {bottoms[arrow.start]}V{tops[arrow.end]}"
            parts.append(f'<text x="{middle + 8}" y="{tops[arrow.end] - 13}" fill="#555">{arrow.label}</text>')
        else:
            lane = heapq.heappop(lanes)[1] if lanes and lanes[0][0] <= arrow.start else len(lanes)
            heapq.heappush(lanes, (arrow.end, lane))
            route = f"M{right} {bottoms[arrow.start] - 10}h{_LANE * (lane + 2)}V{tops[arrow.end] + 12}H{right}"
        parts.append(
            f'<path d="{route}" fill="none" stroke="#444" marker-end="url(#head)"><title>{arrow.label}</title></path>'
        )
    width, height = right + _LANE * (len(lanes) + 1) + _MARGIN, y - _GAP + _MARGIN
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="monospace" font-size="12">',
        '<defs><marker id="head" markerWidth="8" markerHeight="8" refX="8" refY="4" orient="auto">'
        '<path d="M0 0L8 4L0 8z" fill="#444"/></marker></defs>',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])


def dot(plan: Plan) -> str:
    def quoted(*lines: str) -> str:
        plain = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
        return '"' + "\\n".join(plain) + '"'

    boxes, arrows = _diagram(plan)
    lines = ["digraph plan {", '  node [shape=box, style="rounded,filled", fontname=monospace];']
    lines += [
        f'  n{n} [label={quoted(box.title, *box.lines)}, tooltip={quoted(box.tip)}, fillcolor="{_COLOURS[box.kind]}"];'
        for n, box in enumerate(boxes)
    ]
    lines += [f"  n{arrow.start} -> n{arrow.end} [label={quoted(arrow.label)}];" for arrow in arrows]
    return "\n".join([*lines, "}\n"])


FORMATS: dict[str, Callable[[Plan], str]] = {".svg": svg, ".dot": dot, ".gv": dot}
