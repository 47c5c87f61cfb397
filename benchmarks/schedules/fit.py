"""Fits the contraction's costs to sweeps, and rewrites them: `python -m benchmarks.schedules.fit FILE...`.

It fits three in four of the `random` shapes. The rest, and all layers of named models, only measure the regret.
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.schedules import cases
from tileweld.blueprint.capabilities import FragmentLayout
from tileweld.graph.primitives import Contraction
from tileweld.kernels import Schedule
from tileweld.kernels.contraction import costs, estimate
from tileweld.kernels.contraction.problem import problems_of
from tileweld.plugin import Capabilities, FragmentShape

#: Microseconds that any kernel takes, which the estimate leaves out, and an H100's cycles in one.
_LAUNCH, _CLOCK = 2.5, 1755
NAMES = [name for name in vars(costs) if name.isupper()]


class Case(NamedTuple):
    name: str
    backend: str
    #: By schedule, by resource and by name.
    counts: np.ndarray
    microseconds: np.ndarray


def _capabilities(data: dict[str, Any]) -> Capabilities:
    shapes, layout = tuple(FragmentShape(*shape) for shape in data["fragments"]), data["fragment_layout"]
    layout = layout and FragmentLayout(*(tuple(map(tuple, part)) for part in layout))
    return Capabilities(
        **data | {"fragments": shapes, "fragment_layout": layout, "functions": frozenset(data["functions"])}
    )


def load(files: Sequence[str]) -> list[Case]:
    rows, found = defaultdict(list), []
    for row in (json.loads(line) for file in files for line in Path(file).read_text().splitlines()):
        rows[row["case"], row["backend"], row["device"]].append(row)
    for (name, backend, _), some in rows.items():
        body = cases.group(name, capabilities := _capabilities(some[0]["capabilities"])).body
        if body.root and isinstance(body.root.op, Contraction) and some[0]["schedule"]["kind"] != "window":
            estimator = estimate.Estimator(problems_of(body, capabilities), capabilities)
            demands = (estimator.demands(Schedule.from_json(row["schedule"])) for row in some)
            counts = np.array([[[part.get(each, 0) for each in NAMES] for part in parts] for parts in demands])
            found.append(Case(name, backend, counts, np.array([row["us"] for row in some])))
    return found


def predicted(counts: np.ndarray, cycles: np.ndarray) -> np.ndarray:
    return _LAUNCH + np.linalg.norm(counts @ cycles, estimate.SHARPNESS, axis=1) / _CLOCK


def fit(chosen: Sequence[Case]) -> np.ndarray:
    """Least squares on logarithms. Errors common to a case count little, and so do schedules that are far too slow."""
    counts, measured = np.concatenate([x.counts for x in chosen]), np.concatenate([x.microseconds for x in chosen])
    case = np.repeat(np.arange(len(chosen)), [len(x.counts) for x in chosen])
    importance = (np.array([x.microseconds.min() for x in chosen])[case] / measured) ** 2
    start = np.log([getattr(costs, name) for name in NAMES])

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        errors = np.log(predicted(counts, np.exp(logarithms)) / measured)
        common = np.bincount(case, errors * importance) / np.bincount(case, importance)
        return np.concatenate([(errors - 0.8 * common[case]) * importance, 0.03 * (logarithms - start)])

    return np.exp(least_squares(residuals, start, loss="soft_l1", f_scale=0.1, max_nfev=60).x)


def regret(case: Case, cycles: np.ndarray) -> float:
    """The time of the first choice, against the best that was measured."""
    return float(case.microseconds[predicted(case.counts, cycles).argmin()] / case.microseconds.min())


def parts(everything: Sequence[Case]) -> dict[str, list[Case]]:
    drawn = {name: "left out" if at % 4 == 3 else "fitted" for at, name in enumerate(cases.expand("random:0:2000"))}
    return {
        part: [x for x in everything if drawn.get(x.name, "models") == part]
        for part in ("fitted", "left out", "models")
    }


def main() -> None:
    divided, path = parts(load(sys.argv[1:])), Path(costs.__file__)
    cycles, text = np.array([float(f"{each:.2g}") for each in fit(divided["fitted"])]), path.read_text()
    for title, some in divided.items():
        for backend in sorted({x.backend for x in some}):
            losses = sorted((regret(x, cycles), x.name) for x in some if x.backend == backend)
            mean, (worst, name) = np.mean([loss for loss, _ in losses]), losses[-1]
            print(f"{title}, {backend}: {len(losses)} shapes, regret {mean:.3f} on average, {worst:.2f} for {name}")
    for name, value in zip(NAMES, cycles, strict=True):
        text = re.sub(f"(?m)^{name} = .*", f"{name} = {value}", text)
    path.write_text(text)


if __name__ == "__main__":
    main()
