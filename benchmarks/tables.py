"""Results as tables, for a terminal or in Markdown."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks import targets
from benchmarks.engines import BACKENDS, PEERS
from benchmarks.results import REFERENCE, Results, Row
from benchmarks.workloads import workloads

_MODES = ("rapid", "normal", "exhaustive")


@dataclass(frozen=True)
class Table:
    title: str
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: How many of the first columns hold words. The others are set right.
    words: int = 1
    note: str = ""

    def text(self) -> str:
        lines = [self.head, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        pads = [str.ljust] * self.words + [str.rjust] * (len(widths) - self.words)
        body = ("  ".join(pad(*both) for pad, *both in zip(pads, line, widths, strict=True)) for line in lines)
        return "\n".join(filter(None, [f"== {self.title}", *map(str.rstrip, body), self.note]))

    def markdown(self) -> str:
        rule = ["---"] * self.words + ["---:"] * (len(self.head) - self.words)
        body = "\n".join(f"| {' | '.join(line)} |" for line in (self.head, rule, *self.rows))
        return "\n\n".join(filter(None, [f"### {self.title}", body, self.note]))


def number(value: float) -> str:
    """Three significant digits, or more for a large number."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _engines(results: Results, names: Sequence[str]) -> list[str]:
    present = {row.engine for row in results.rows if row.workload in names and row.status != "unavailable"}
    return [*(name for name in BACKENDS if name in present), *sorted(present - {*BACKENDS, REFERENCE}, key=_place)]


def _place(engine: str) -> int:
    return list(PEERS).index(engine) if engine in PEERS else -1


def _names(*groups: str) -> list[str]:
    return [name for name, workload in workloads().items() if workload.group in groups and name != "overhead"]


def _cell(row: Row | None, show: Callable[[Row], str]) -> str:
    if row is None or row.status == "unavailable" or (row.engine in PEERS and show is _memory):
        return ""
    return show(row) if row.status == "ok" else row.status.upper()


def _figure(name: str, scale: float) -> Callable[[Row], str]:
    return lambda row: number(row.seconds[name] * scale) if name in row.seconds else ""


def _grid(
    results: Results, title: str, lines: Sequence[tuple[str, str, Callable[[Row], str]]], note: str = ""
) -> Table:
    """Each line has a label, a workload, and a way to show its rows."""
    engines = _engines(results, [name for _, name, _ in lines])
    rows = [[label, *(_cell(results.find(name, each), show) for each in engines)] for label, name, show in lines]
    return Table(title, ["workload", *engines], [row for row in rows if any(row[1:])], note=note)


def _operators(results: Results, title: str, groups: Sequence[str]) -> Table:
    def show(row: Row) -> str:
        device, wall = (number(row.seconds[name] * 1e6) for name in ("device", "wall"))
        return device if row.engine in PEERS else f"{device} ({wall})"

    table = _grid(results, f"{title}: µs of device time (and of wall clock)", [(n, n, show) for n in _names(*groups)])
    rows = [[*line, _best_rate(results, line[0])] for line in table.rows]
    return Table(table.title, [*table.head, "best backend"], rows)


def _best_rate(results: Results, name: str) -> str:
    rows = [row for backend in BACKENDS if (row := results.find(name, backend)) and row.status == "ok"]
    if name == "copy" and (copy := results.find(name, "torch")) and copy.status == "ok" and not rows:
        return f"torch: {number(copy.bytes / copy.seconds['device'] / 1e9)} GB/s"
    if not rows:
        return ""
    seconds = min(row.seconds["device"] for row in rows)
    # Below this many operations a byte, memory is the limit.
    if rows[0].flops < 30 * rows[0].bytes:
        return f"{number(rows[0].bytes / seconds / 1e9)} GB/s"
    return f"{number(rows[0].flops / seconds / 1e12)} Top/s"


def _memory(row: Row) -> str:
    if not row.memory:
        return ""
    weights, total, live = (row.memory[name] / 1e6 for name in ("weights", "total", "largest_live_set"))
    return f"{weights:.1f} + {total - weights:.1f} ({live:.1f})"


def _tuning(results: Results) -> Table:
    modes = [mode for mode in _MODES if any(row.tune == mode for row in results.rows)]
    lines = []
    for name, workload in workloads().items():
        figure, scale, unit = ("wall", 1e3, "ms") if workload.group in ("models", "cpu") else ("device", 1e6, "µs")

        def show(row: Row, figure: str = figure, scale: float = scale, unit: str = unit) -> str:
            text = f"{number(row.seconds[figure] * scale)} {unit}"
            default = results.find(row.workload, row.engine, beside=row)
            if row.tune == "off" or default is None or default.status != "ok":
                return text
            return f"{text}, {default.seconds[figure] / row.seconds[figure]:.2f}× in {row.seconds['prepare']:.0f} s"

        for backend in dict.fromkeys(row.engine for row in results.rows if row.workload == name and row.tune != "off"):
            lines.append([name, backend, *(_cell(results.find(name, backend, mode), show) for mode in ("off", *modes))])
    return Table(
        "Tuning: time, gain, and the time to tune and compile", ["workload", "backend", "default", *modes], lines, 2
    )


def measurements(results: Results) -> list[Table]:
    models, ms = _names("models"), 1e3
    paths = (("submit a run", "call"), ("run and wait", "latency"), ("host to host", "host"))
    states = (("cold", "cold"), ("warm", "warm"), ("warm, driver's cache on but empty", "shipped"))
    slow = [(f"{name}, {label}", name, _figure(state, 1)) for name in _names("startup") for label, state in states]
    slow += [(name, name, _figure("cold", 1)) for name in _names("compile")]
    tables = [
        _operators(results, "Operators", ["operators", "gemm"]),
        _operators(results, "Neighbouring shapes", ["neighbours"]),
        _operators(results, "MiniLM's shapes", ["minilm"]),
        _grid(results, "Models, data on the device: ms", [(name, name, _figure("wall", ms)) for name in models]),
        _grid(results, "Models, host array to host array: ms", [(name, name, _figure("host", ms)) for name in models]),
        _grid(results, "Device memory: MB of weights + the rest (largest live set)", [(n, n, _memory) for n in models]),
        _grid(results, "A run of one tiny kernel: µs", [(label, "overhead", _figure(f, 1e6)) for label, f in paths]),
        _grid(results, "Start-up and compile time: s", slow),
        _grid(results, "On a CPU: ms", [(name, name, _figure("wall", ms)) for name in _names("cpu")]),
        _tuning(results),
    ]
    return [_without_empty_columns(table) for table in tables if table.rows]


def _without_empty_columns(table: Table) -> Table:
    head, *rows = zip(*(column for column in zip(table.head, *table.rows, strict=True) if any(column[1:])), strict=True)
    return Table(table.title, head, rows, table.words, table.note)


def target_table(results: Results, complete: bool = False) -> Table:
    """`complete` keeps the targets that weren't measured."""
    lines = []
    for target in targets.TARGETS:
        found = targets.outcomes(results, target)
        if not found and not complete:
            continue
        cells = {outcome.backend: str(outcome) for outcome in found}
        # The deepest mode comes last, and so it is the one shown.
        tunable = target.tune == "off" and "memory" not in target.goal
        tuned = {each.backend: each for mode in _MODES if tunable for each in targets.outcomes(results, target, mode)}
        cells = {name: cell + (f" [{tuned[name]}]" if name in tuned else "") for name, cell in cells.items()}
        goal = target.goal + (", on the best" if target.best else "")
        lines.append([target.workload, goal, *(cells.get(b, "") for b in BACKENDS), targets.verdict(target, found)])
    text = "".join(cell for line in lines for cell in line)
    notes = ["Tuned figures are in brackets, and don't count."] * ("[" in text)
    notes += ["† compares figures of different runs."] * ("†" in text)
    if results.tiny or any(row.cpu and row.workload != "cpu-chain" for row in results.rows if row.engine in BACKENDS):
        notes.append("The targets are for an H100 or H200 at full size, which these figures are not.")
    return Table("Targets", ["workload", "target", *BACKENDS, "result"], lines, 2, " ".join(notes))


def kernel_tables(results: Results) -> Iterator[Table]:
    """A network's launches of one kernel share a line. The dearest come first."""
    for row in results.rows:
        if not row.kernels:
            continue
        same: dict[tuple[str, str, int, int], list[float]] = {}
        for each in row.kernels:
            same.setdefault((each["name"], each["schedule"], each["bytes"], each["flops"]), []).append(each["seconds"])
        lines = []
        for (name, schedule, size, flops), times in sorted(same.items(), key=lambda item: -sum(item[1])):
            mean = max(sum(times) / len(times), 1e-12)
            figures = (size / 1e6, mean * 1e6, size / mean / 1e9, flops / mean / 1e12)
            lines.append([name, schedule, str(len(times)), *map(number, figures)])
        title = f"{row.workload} on {row.engine}, tune={row.tune}: {number(row.seconds['device'] * 1e6)} µs"
        yield Table(title, ["kernel", "schedule", "launches", "MB", "µs", "GB/s", "Top/s"], lines, 2)


def devices(results: Results) -> Table:
    found = {(row.engine, row.device, row.version) for row in results.rows if row.device}
    return Table("Devices", ["engine", "device", "version"], sorted(found, key=lambda x: (_place(x[0]), x)), 3)


def problems(results: Results) -> list[str]:
    """One line for each engine and cause."""
    causes: dict[tuple[str, str, str], list[str]] = {}
    for row in results.rows:
        if row.status != "ok":
            causes.setdefault((row.engine, row.status, " ".join(row.message.split())[:240]), []).append(row.workload)
    return [
        f"{engine} {status.upper()} on {names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {message}"
        for (engine, status, message), names in causes.items()
    ]
