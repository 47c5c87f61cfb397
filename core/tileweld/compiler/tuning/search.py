"""Searches a plan's schedules under one time budget, which goes first to the kernels that cost most."""

from __future__ import annotations

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import NamedTuple

from tileweld import kernels
from tileweld.blueprint.capabilities import Capabilities
from tileweld.compiler.codegen import KernelCompiler
from tileweld.compiler.fingerprint import digest
from tileweld.compiler.tuning.store import TuningResult, TuningStore, identity, kernel_key
from tileweld.compiler.tuning.testbed import Testbed
from tileweld.errors import TileweldError
from tileweld.fusion import Group, Plan
from tileweld.graph.sizes import typical
from tileweld.kernels import Schedule
from tileweld.progress import Progress, progress
from tileweld.runtime.device import Device
from tileweld.runtime.session import Built

log = logging.getLogger("tileweld")


class Mode(NamedTuple):
    #: How many of a kernel's schedules to try, beside the default.
    candidates: float
    seconds: float


#: In order of depth.
MODES = {
    "off": Mode(0, 0),
    "rapid": Mode(12, 40),
    "normal": Mode(48, 300),
    "exhaustive": Mode(math.inf, math.inf),
}
#: A schedule must take at most this share of the best time so far. Smaller gains are noise.
MARGIN = 0.98
_ROUNDS = 9
_LONG_SECONDS = 0.05


def depth(mode: str) -> int:
    return list(MODES).index(mode) if mode in MODES else 0


def stored_schedule(result: TuningResult | None, group: Group, capabilities: Capabilities) -> Schedule | None:
    """Gives a result's schedule, unless this release or these capabilities can't use it."""
    if result is None or result.schedule is None:
        return None
    try:
        schedule = Schedule.from_json(result.schedule)
        return schedule if kernels.is_valid(group.body, schedule, capabilities) else None
    except (TileweldError, ValueError, TypeError, KeyError):
        return None


@dataclass(eq=False)
class Search:
    """Where the search for one distinct kernel stands."""

    group: Group
    #: How often a run launches it.
    launches: int = 0
    #: None while nothing beats the default.
    schedule: Schedule | None = None
    seconds: float = 0.0
    default_seconds: float = 0.0
    mode: str = "off"
    tried: list[str] = field(default_factory=list)
    #: Schedules tried in this search: all of them, those that wouldn't build or run, and those that gave wrong results.
    measured: int = 0
    failed: int = 0
    wrong: int = 0
    candidates: list[Schedule] = field(default_factory=list)
    default: Built | None = None
    best: Built | None = None


class Tuner:
    """A scheduler for `driver.compile`. With `resume`, it goes on with kernels that a budget once cut short."""

    def __init__(self, mode: str, store: TuningStore | None, budget: float | None = None, resume: bool = False) -> None:
        if not isinstance(mode, str) or mode not in MODES:
            raise TileweldError(f"tune must be one of {', '.join(map(repr, MODES))}, not {mode!r}")
        self.mode = mode
        self.store = store
        self.budget = MODES[mode].seconds if budget is None else budget
        self.resume = resume
        #: The last call's. They also keep its winners built, for the compile that follows.
        self.searches: list[Search] = []
        #: Why results couldn't be stored, if they couldn't.
        self.unsaved = ""
        self._testbeds: dict[Search, Testbed] = {}

    def __call__(self, plan: Plan, device: Device) -> list[Schedule | None]:
        groups, self._constants = plan.groups, plan.constants
        #: A kernel with lengths is timed at those that it is being compiled for.
        self._lengths = {dim.name: dim.example or 0 for dim in plan.lengths}
        if self.mode == "off" and (self.store is None or not self.store.folder.is_dir()):
            return [None] * len(groups)
        self._device, self._start = device, time.monotonic()
        searches = {}
        for group in groups:
            if group.body not in searches:
                searches[group.body] = self._recall(group)
            searches[group.body].launches += 1
        self.searches = list(searches.values())
        if pending := [search for search in self.searches if search.candidates]:
            try:
                with KernelCompiler(device, cache=False) as compiler, progress("Tuning", 1) as bar:
                    self._search(pending, compiler, bar)
                for search in pending:
                    search.mode = max(search.mode, self.mode, key=depth)
            finally:
                self._testbeds.clear()
                for search in pending:
                    self._save(search)
        return [searches[group.body].schedule for group in groups]

    def _recall(self, group: Group) -> Search:
        capabilities = self._device.capabilities
        search = Search(group)
        result = self.store.find(self._device, group.body.key) if self.store else None
        search.schedule = stored_schedule(result, group, capabilities)
        if result is not None and (result.schedule is None or search.schedule is not None):
            search.seconds, search.default_seconds = result.seconds, result.default_seconds
            search.mode, search.tried = result.mode, list(result.tried)
        elif result is None and self.store and group.narrowest and not group.body.lengths:
            search.schedule = stored_schedule(self.store.find(self._device, group.narrowest.key), group, capabilities)
        is_launched = all(guard.holds(self._lengths) for guard in group.when)
        if is_launched and (self.resume or depth(search.mode) < depth(self.mode)):
            others = kernels.schedules(group.body, capabilities)[1:]
            others = others[: int(min(len(others), MODES[self.mode].candidates))]
            tried = set(search.tried)
            search.candidates = [schedule for schedule in others if _mark(schedule) not in tried]
        return search

    def _search(self, searches: list[Search], compiler: KernelCompiler, bar: Progress) -> None:
        capabilities = self._device.capabilities
        by_size = sorted(
            searches, key=lambda s: -s.launches * (typical(s.group.body.flops) + 16 * typical(s.group.traffic))
        )
        defaults = [(search, kernels.default_schedule(search.group.body, capabilities)) for search in by_size]
        # Half the budget at most, or a short one would end before any candidate was tried.
        for search, _, future in self._built(defaults, compiler, self.budget / 2):
            search.default = search.best = future.result()[0]
            if search.schedule is not None:
                search.best = compiler.build(search.group, search.schedule).result()[0]
            samples = self._race(search, [search.default, search.best], 3)
            search.default_seconds, search.seconds = map(statistics.median, samples)
            bar.show(self._elapsed() / self.budget, search.group.name)

        ranked = [
            (search.launches * search.seconds / rank, search, schedule)
            for search in by_size
            if search.default is not None
            for rank, schedule in enumerate(search.candidates, 1)
        ]
        jobs = [(search, schedule) for _, search, schedule in sorted(ranked, key=lambda job: -job[0])]
        for done, (search, schedule, future) in enumerate(self._built(jobs, compiler, self.budget)):
            bar.show(max(done / len(jobs), self._elapsed() / self.budget), search.group.name)
            self._challenge(search, schedule, future)
            search.measured += 1
            search.tried.append(_mark(schedule))

    def _built(
        self, jobs: Sequence[tuple[Search, Schedule]], compiler: KernelCompiler, deadline: float
    ) -> Iterator[tuple[Search, Schedule, Future[tuple[Built, bool]]]]:
        """Yields jobs in order until the deadline, building some ahead."""
        waiting = deque(jobs)
        building: deque[tuple[Search, Schedule, Future[tuple[Built, bool]]]] = deque()
        while (waiting or building) and self._elapsed() < deadline:
            # A build would take cores from a software device, so there the two take turns.
            if not (self._device.software and building):
                while waiting and len(building) < compiler.workers and self._elapsed() < deadline:
                    search, schedule = waiting.popleft()
                    building.append((search, schedule, _start(compiler, search.group, schedule)))
                    if not self._device.software and building[0][2].done():
                        break
                if self._device.software:
                    wait([future for _, _, future in building])
            if building:
                yield building.popleft()
        for _, _, future in building:
            future.cancel()

    def _challenge(self, search: Search, schedule: Schedule, future: Future[tuple[Built, bool]]) -> None:
        assert search.default is not None and search.best is not None
        testbed = self._testbed(search)
        try:
            kernel = future.result()[0]
            testbed.sample(testbed.timer(kernel))
        except TileweldError as error:
            testbed.sample(
                testbed.timer(search.default)
            )  # Raises if the fault is the device's, and not the schedule's.
            log.info("Schedule %s of %s is left out: %s", schedule, search.group.name, error)
            search.failed += 1
            return
        long = search.default_seconds > _LONG_SECONDS
        # Clocks drift, so even this first look is against the best as it runs now, and not against its stored time.
        incumbent, glimpse = map(min, self._race(search, [search.best, kernel], 1 if long else 3))
        if glimpse >= incumbent:
            return
        rounds = 3 if long else _ROUNDS
        samples = self._race(search, [search.default, search.best, kernel], rounds)
        default, best, seconds = map(statistics.median, samples)
        if default <= best:
            search.schedule, search.best, best = None, search.default, default
        search.default_seconds, search.seconds = default, best
        # On a noisy device, one of many equal schedules will have a lucky median. It won't also win most rounds.
        wins = sum(new < min(old) for *old, new in zip(*samples, strict=True))
        if seconds >= MARGIN * best or wins < 0.75 * rounds:
            return
        if not testbed.agrees(kernel):
            log.warning("Schedule %s of %s gave a wrong result, and is left out", schedule, search.group.name)
            search.wrong += 1
            return
        search.schedule, search.best, search.seconds = schedule, kernel, seconds
        self._save(search)

    def _race(self, search: Search, rivals: list[Built], rounds: int) -> list[list[float]]:
        """Times kernels in turns, so that a drifting clock or a busy device treats them alike."""
        testbed = self._testbed(search)
        timers = {kernel: testbed.timer(kernel) for kernel in dict.fromkeys(rivals)}
        testbed.warm()
        samples = [{kernel: testbed.sample(timer) for kernel, timer in timers.items()} for _ in range(rounds)]
        return [[sample[kernel] for sample in samples] for kernel in rivals]

    def _testbed(self, search: Search) -> Testbed:
        """Keeps the latest testbeds' buffers, within a quarter of the device's memory."""
        testbed = self._testbeds.pop(search, None)
        if testbed is None:
            room = min(self._device.memory // 4 or 1 << 30, 4 << 30) - typical(search.group.traffic)
            while self._testbeds and sum(typical(other.group.traffic) for other in self._testbeds) > room:
                del self._testbeds[next(iter(self._testbeds))]
            assert search.default is not None
            testbed = Testbed(search.group, self._constants, self._lengths, self._device, search.default)
        self._testbeds[search] = testbed
        return testbed

    def _save(self, search: Search) -> None:
        if search.schedule is not None and search.seconds >= search.default_seconds:
            search.schedule, search.best, search.seconds = None, search.default, search.default_seconds
        if self.store is None or (search.mode == "off" and not search.tried and search.schedule is None):
            return
        result = TuningResult(
            device=identity(self._device),
            key=kernel_key(search.group.body.key),
            kernel=search.group.name,
            schedule=None if search.schedule is None else search.schedule.to_json(),
            seconds=search.seconds,
            default_seconds=search.default_seconds,
            mode=search.mode,
            tried=search.tried,
        )
        try:
            self.store.write(result)
        except OSError as error:
            if not self.unsaved:
                self.unsaved = f"Can't store tuning results in {self.store.folder} ({error.strerror or error})"
                log.warning("%s. Set TILEWELD_CACHE_DIR to a folder with room", self.unsaved)

    def _elapsed(self) -> float:
        return time.monotonic() - self._start


def _start(compiler: KernelCompiler, group: Group, schedule: Schedule) -> Future[tuple[Built, bool]]:
    """Gives a failure to lower the same form as a failure to build."""
    try:
        return compiler.build(group, schedule)
    except TileweldError as error:
        failed: Future[tuple[Built, bool]] = Future()
        failed.set_exception(error)
        return failed


def _mark(schedule: Schedule) -> str:
    return digest(schedule.to_json())[:12]
