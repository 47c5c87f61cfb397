"""Fits the contraction estimate to sweeps, and rewrites its weights: `python -m benchmarks.schedules.fit FILE...`."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from benchmarks.schedules import cases
from tileweld.kernels import Schedule
from tileweld.kernels.contraction import weights
from tileweld.kernels.contraction.estimate import SHARPNESS, Demands, Estimator
from tileweld.kernels.contraction.problem import Problem
from tileweld.plugin import Capabilities, FragmentShape

#: Microseconds that any kernel takes, which the estimate leaves out.
_LAUNCH = 2.5
#: For each case, backend and device: schedules, with their demands and measured microseconds.
Measurements = dict[tuple[str, str, str], list[tuple[Schedule, Demands, float]]]


def _capabilities(data: dict[str, Any]) -> Capabilities:
    shapes = tuple(FragmentShape(*shape) for shape in data["fragments"])
    return Capabilities(**data | {"fragments": shapes, "functions": frozenset(data["functions"])})


def load(files: list[str]) -> Measurements:
    measurements, estimators = defaultdict(list), {}
    for row in (json.loads(line) for file in files for line in Path(file).read_text().splitlines()):
        schedule, key = Schedule.from_json(row["schedule"]), (row["case"], row["backend"], row.get("device", ""))
        if schedule.kind in weights.WEIGHTS:
            if key not in estimators:
                capabilities = _capabilities(row["capabilities"])
                problem = Problem(cases.group(row["case"], capabilities).body, capabilities)
                estimators[key] = Estimator(problem, capabilities)
            measurements[key].append((schedule, estimators[key].demands(schedule), row["us"]))
    return measurements


def fit(measurements: Measurements) -> dict[str, tuple[tuple[float, ...], ...]]:
    """Least squares on logarithms. Errors common to a case count little, and so do schedules that are far too slow."""
    groups = [(kind, at, part) for kind, parts in weights.WEIGHTS.items() for at, part in enumerate(parts)]
    ends = np.cumsum([len(part) for *_, part in groups])
    rows = [(case, *row) for case, some in enumerate(measurements.values()) for row in some]
    counts = np.zeros((len(rows), ends[-1]))
    for number, (_, schedule, demands, _) in enumerate(rows):
        for (kind, at, part), end in zip(groups, ends, strict=True):
            if kind == schedule.kind:
                counts[number, end - len(part) : end] = demands[at]
    case, measured = np.array([row[0] for row in rows]), np.log([row[3] for row in rows])
    best = np.log([min(us for *_, us in some) for some in measurements.values()])
    importance = np.exp(best[case] - measured)
    start = np.log(np.concatenate([part for *_, part in groups]))

    def estimates(logarithms: np.ndarray) -> np.ndarray:
        sums = np.add.reduceat(counts * np.exp(logarithms), np.r_[0, ends[:-1]], axis=1)
        return np.log(_LAUNCH + (sums**SHARPNESS).sum(1) ** (1 / SHARPNESS))

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        errors = estimates(logarithms) - measured
        common = np.bincount(case, errors * importance) / np.bincount(case, importance)
        return np.concatenate([(errors - 0.8 * common[case]) * importance, 0.03 * (logarithms - start)])

    fitted = least_squares(residuals, start, loss="soft_l1", f_scale=0.1, max_nfev=60).x
    estimated = estimates(fitted)
    losses = [np.exp(measured[case == at][estimated[case == at].argmin()] - low) for at, low in enumerate(best)]
    print(f"The first choice takes {np.mean(losses):.3f} times the best measured, on average. The worst:")
    for loss, key in sorted(zip(losses, measurements, strict=True), reverse=True)[:12]:
        print(f"  {loss:.2f} {' '.join(key)}")
    result = defaultdict(tuple)
    for (kind, _, part), end in zip(groups, ends, strict=True):
        result[kind] += (tuple(float(f"{value:.2g}") for value in np.exp(fitted[end - len(part) : end])),)
    return dict(result)


def main() -> None:
    path = Path(weights.__file__)
    head = path.read_text().partition(" = {")[0]
    lines = [f"{head} = {{"]
    for kind, parts in fit(load(sys.argv[1:])).items():
        lines += [f'    "{kind}": (', *(f"        {part}," for part in parts), "    ),"]
    path.write_text("\n".join([*lines, "}\n"]))


if __name__ == "__main__":
    main()
