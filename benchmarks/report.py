"""Prints saved results as Markdown, and draws their chart. Later runs' rows replace earlier ones'."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import chart, results, tables


def markdown(merged: results.Results, details: bool, kernels: bool) -> Iterator[str]:
    runs = [[run.started[:10], run.host, f"`{run.command}`"] for run in merged.runs]
    shown = [table for table in tables.measurements(merged) if details or not table.detail]
    shown += [tables.target_table(merged, complete=True), tables.devices(merged)]
    shown += [tables.Table("Runs", ["date", "host", "command"], runs, 3)]
    yield from (table.markdown() for table in (*shown, *(tables.kernel_tables(merged) if kernels else ())))
    if problems := tables.problems(merged):
        yield "### Not measured\n\n" + "\n".join(f"- {line}" for line in problems)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="from `python -m benchmarks --json FILE`")
    parser.add_argument("--chart", default="docs/performance.svg", help="an SVG file, or 'none' (default: %(default)s)")
    parser.add_argument("--details", action="store_true", help="add the operators, classifiers, memory and tuning")
    parser.add_argument("--kernels", action="store_true", help="add each kernel's time and schedule")
    options = parser.parse_args(arguments)
    try:
        merged = results.Results(run for path in options.files for run in results.load(path))
        print(*markdown(merged, options.details, options.kernels), sep="\n\n")
        if options.chart != "none":
            chart.draw(merged, Path(options.chart))
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])
