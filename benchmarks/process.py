"""Starts a worker and steps it through its stages. Its crash or hang costs only the row that it was at."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from benchmarks.context import NO_DRIVER_CACHES, Context
from benchmarks.jobs import Job
from benchmarks.results import Row

ROOT = Path(__file__).resolve().parent.parent
#: The user's own cache may hold tuning results, which would pass for default schedules.
_CACHES = {"TILEWELD_CACHE_DIR": "tileweld", "TORCHINDUCTOR_CACHE_DIR": "inductor", "CACHEDB": "tinygrad.db"}


class Process:
    def __init__(self, context: Context, job: Job, record: Callable[[Row], None]) -> None:
        self.job, self._record, self._limit = job, record, context.settings.limit
        #: Whether it has finished a stage, and sleeps until it is told to go on.
        self.waiting = False
        self.ended = False
        self._at, self._verdict = job.left[0].name, ""
        self._failures = job.failures
        self._log = context.folder / f"{job.engine}-{job.tune}-{self._at}.log"
        environment = os.environ | {name: str(context.folder / place) for name, place in _CACHES.items()}
        environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
        if job.alone:
            environment |= NO_DRIVER_CACHES
        reader, writer = os.pipe()
        task = {"engine": job.engine, "tune": job.tune, "workloads": [each.name for each in job.left], "pipe": writer}
        # A new process after every exception would take minutes, for an engine that is simply broken.
        task |= {"settings": asdict(context.settings), "persist": job.failures >= 2}
        self._messages = os.fdopen(reader)
        with open(writer, "w"), open(self._log, "a") as output:
            self._child = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", json.dumps(task)],
                bufsize=0,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[writer],
                start_new_session=True,
            )

    def advance(self) -> None:
        """Has it do its next stage, and returns when it waits again or is gone."""
        if self.ended:
            return
        if self.waiting:
            self.waiting = False
            with contextlib.suppress(BrokenPipeError):
                self._child.stdin.write(b"\n")
        for line in self._messages:
            match json.loads(line) if line.endswith("\n") else None:
                case {"at": name}:
                    self._at = name
                case {"row": fields}:
                    self._report(Row(**fields))
                case "waiting":
                    self.waiting = True
                    return
        status = self._child.wait()
        self.close()
        if status or (self.job.left and self.job.failures == self._failures):
            self._charge(self._verdict or _cause(status, self._log, self._limit))

    def kill(self, verdict: str = "") -> None:
        """Ends its process group, which holds any compilers that it started. Any thread may call this."""
        self._verdict = verdict
        if not self.ended:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def close(self) -> None:
        """Returns once it is gone, and its context on the device with it."""
        self.kill(self._verdict)
        self.ended, self.waiting = True, False
        self._child.wait()
        self._child.stdin.close()
        self._messages.close()

    def _report(self, row: Row) -> None:
        self.job.left[:] = [each for each in self.job.left if each.name != row.workload]
        self.job.failures += row.status == "failed"
        self._record(row)

    def _charge(self, reason: str) -> None:
        job = self.job
        job.deaths += 1
        if any(each.name == self._at for each in job.left):
            self._report(Row(self._at, job.engine, job.tune, "failed", reason))
        # An engine that keeps hanging would spend the limit on each of its workloads.
        for each in job.left[:] if job.deaths >= 2 else ():
            self._report(Row(each.name, job.engine, job.tune, "failed", "not tried, after two of its processes died"))


def _cause(status: int, log: Path, limit: float) -> str:
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines() if line.strip()]
    # faulthandler prints the main thread last, with its innermost frame first.
    heads = [number for number, line in enumerate(lines[:-1]) if line.endswith("(most recent call first):")]
    last = lines[heads[-1] + 1] if heads else "".join(lines[-1:])
    if status == -signal.SIGALRM:
        return f"over the limit of {limit:g} s: {last}"
    return f"{signal.strsignal(-status) if status < 0 else f'exit status {status}'}: {last}"
