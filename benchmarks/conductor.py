"""Orders a run's processes, so that compiling fills every core and yet each engine is timed alone.

First everything is exported and compiled at once, into caches on disk. Then the engines take turns. An engine's
processes load and check together, and sleep while they time their rows one by one. No other engine has a process then:
an idle CUDA or OpenCL context keeps an NVIDIA GPU's clock up, which would flatter Vulkan.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

from benchmarks.context import Context
from benchmarks.engines import PEERS
from benchmarks.jobs import Job
from benchmarks.process import Process
from benchmarks.results import REFERENCE, Row
from benchmarks.workloads import Network

#: Of the time left until the deadline, how much compiling may take, and how much one engine's loading. What isn't
#: ready by then is given up, so that the rest can still be timed.
_COMPILING_SHARE, _LOADING_SHARE = 0.7, 0.5


class Conductor:
    def __init__(
        self,
        context: Context,
        width: int,
        deadline: float | None,
        record: Callable[[Row], None],
        say: Callable[[str], None],
    ) -> None:
        self._context, self._width, self._record, self._say = context, width, record, say
        self._end = time.monotonic() + (deadline or math.inf)
        self._lock = threading.RLock()
        self._processes: list[Process] = []
        self._late = False
        self.stopped = False

    def run(self, jobs: Sequence[Job]) -> None:
        timed = [job for job in jobs if job.engine != REFERENCE]
        try:
            with _after(self._end - time.monotonic(), self._stop):
                self._say("Exporting and compiling")
                ready = self._compile([job for job in jobs if not job.alone], self._wave(timed))
                while (wave := self._wave(timed)) and not self.stopped:
                    self._time(wave, ready)
                    ready = {}
        finally:
            for process in self._processes:
                process.close()

    def _wave(self, jobs: Sequence[Job]) -> list[Job]:
        """The next jobs whose processes may be alive together."""
        left = [job for job in jobs if job.left]
        if not left or left[0].alone:
            return left[:1]
        return [job for job in left if job.engine == left[0].engine and not job.alone][: self._width]

    def _compile(self, jobs: Sequence[Job], first: Sequence[Job]) -> dict[Job, Process]:
        """Writes the references and fills the caches. The processes of the `first` wave stay, and are returned."""
        references = [job for job in jobs if job.engine == REFERENCE]
        caching = (job for job in jobs if job.engine not in PEERS or PEERS[job.engine].caches or job in first)
        queued = [job for job in caching if job.engine != REFERENCE]

        def write(job: Job) -> None:
            while job.left and self._prepare(job):
                pass

        def fill(job: Job) -> Process | None:
            if (process := self._prepare(job)) and job not in first:
                process.close()
            return process

        def blocked(job: Job) -> bool:
            files = {each.stem for each in job.left if isinstance(each, Network)}
            reads = job.engine not in PEERS or PEERS[job.engine].reads_onnx
            return reads and any(getattr(each, "stem", "") in files for other in unwritten for each in other.left[:])

        with self._together(_COMPILING_SHARE) as executor:
            unwritten, filling = list(references), {}
            writing = {executor.submit(write, job): job for job in references}
            done = as_completed(writing)
            while queued:
                filling |= {job: executor.submit(fill, job) for job in queued if not blocked(job)}
                if queued := [job for job in queued if job not in filling]:
                    unwritten.remove(writing[next(done)])
            for future in writing:
                future.result()
            processes = {job: future.result() for job, future in filling.items()}
        return {job: process for job, process in processes.items() if process and process.waiting}

    def _time(self, wave: Sequence[Job], ready: dict[Job, Process]) -> None:
        # The first wave may have changed, if all its rows failed to compile.
        for job in ready.keys() - wave:
            ready.pop(job).close()

        def load_and_check(job: Job) -> Process | None:
            if process := ready.get(job) or self._prepare(job):
                process.advance()
            return process

        self._say(f"Loading and checking on {wave[0].engine}")
        with self._together(_LOADING_SHARE if len(wave) > 1 else math.inf) as executor:
            processes = [process for process in executor.map(load_and_check, wave) if process]
        self._say(f"Timing {wave[0].engine}")
        # A paused loop comes last, when not even its own engine has another process.
        for process in sorted(processes, key=lambda each: any(getattr(x, "paused", False) for x in each.job.left)):
            process.advance()
            process.close()

    def _prepare(self, job: Job) -> Process | None:
        with self._lock:
            if self.stopped or self._late:
                return None
            self._processes.append(process := Process(self._context, job, self._report))
        process.advance()
        return process

    @contextmanager
    def _together(self, share: float) -> Iterator[ThreadPoolExecutor]:
        left = max(self._end - time.monotonic(), 1e-3)
        with _after(share * left, self._give_up), ThreadPoolExecutor(self._width) as executor:
            try:
                yield executor
            except BaseException:
                self._stop()
                raise
        self._late = False

    def _give_up(self) -> None:
        with self._lock:
            self._late = True
            for process in self._processes:
                if not process.waiting:
                    process.kill("not ready in time for the deadline")

    def _stop(self) -> None:
        with self._lock:
            self.stopped = True
            for process in self._processes:
                process.kill()

    def _report(self, row: Row) -> None:
        with self._lock:
            # A reference is worth a row only if it is missing. What the end of the run cut short has not failed.
            if row.engine != REFERENCE if row.status == "ok" else not self.stopped:
                self._record(row)


@contextmanager
def _after(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    """Does `action` if the block takes that long."""
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), action)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
