"""./dev targets"""

import sys

import click

from targets.catalog import TARGETS
from targets.survey import Survey, compile_for, execute
from targets.workloads import workloads

#: What CI has time for.
_BRIEF = ("swiftshader", "rdna3")
_COLUMNS = "{:<13} {:>8} {:>6} {:>7} {:>8} {:>6} {:>7} {:>12} {:>8} {:>7} {:>7}  {}"
_HEADINGS = "target failures passed kernels spilling spills retries instructions largest seconds slowest device"


def _row(survey: Survey) -> str:
    figures = [str(survey.passed or "-")] + ["-"] * 8
    if kernels := survey.kernels:
        spills, sizes = ([each[name] for each in kernels] for name in ("spills", "instructions"))
        seconds, retries = [each["seconds"] for each in survey.builds], len(survey.builds) - len(kernels)
        counts = len(kernels), sum(map(bool, spills)), sum(spills), retries, sum(sizes), max(sizes)
        figures[1:] = [*(f"{count:,}" for count in counts), f"{sum(seconds):.1f}", f"{max(seconds):.2f}"]
    return _COLUMNS.format(survey.target.name, len(survey.failures), *figures, survey.device)


@click.command(epilog=f"Targets: {', '.join(TARGETS)}. By default: {', '.join(_BRIEF)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(TARGETS)), metavar="[TARGET]...")
@click.option("--full", is_flag=True, help="Take every target.")
@click.option("-k", "part", default="", metavar="TEXT", help="Compile only the workloads with this in their names.")
@click.option("--verbose", "-v", is_flag=True, help="Print a line for every kernel that is built.")
def main(names: tuple[str, ...], full: bool, part: str, verbose: bool) -> None:
    """Run the quick suite on drivers that execute, and compile it and three models with those that only compile."""
    chosen = [name for name, _ in workloads() if part in name]
    if not chosen:
        raise click.UsageError(f"No workload has {part!r} in its name")
    click.echo(_COLUMNS.format(*_HEADINGS.split()))
    failed = False
    for target in map(TARGETS.__getitem__, names or (TARGETS if full else _BRIEF)):
        survey = execute(target) if target.executes else compile_for(target, chosen)
        click.echo(_row(survey))
        for each in survey.builds * verbose:
            click.echo("  {instructions:7,} {spills:5} spills {seconds:5.2f} s  {workload} {name}".format(**each))
        for failure in survey.failures:
            click.echo(f"  FAILED {failure if verbose else ' '.join(failure.split())[:200]}")
        failed |= bool(survey.failures)
    sys.exit(failed)


main()
