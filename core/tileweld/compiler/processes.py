"""Other Python processes that compile for this one. They answer pickled requests, one at a time.

`multiprocessing` would import the user's main script again, or fork a process that has a driver's threads.
"""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Worker:
    """It ends when it is killed, or when this process does."""

    def __init__(self) -> None:
        if getattr(sys, "frozen", False) or not Path(sys.executable).name.lower().startswith("python"):
            raise OSError(f"{sys.executable} is no Python interpreter")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # It mustn't get the terminal's Ctrl-C.
        )

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Whatever goes wrong there is an OSError here."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None and answers is not None
        try:
            requests.write(pickle.dumps((function.__module__, function.__name__, pickle.dumps(args))))
            requests.flush()
            failure, result = pickle.load(answers)
        except (EOFError, ValueError, TypeError, AttributeError, pickle.PickleError) as error:
            raise OSError(f"{type(error).__name__}: {error}") from None
        if failure:
            raise OSError(failure)
        return result

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(OSError), self._process:
            pass


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Drivers and plugins may print.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        module, name, args = pickle.load(sys.stdin.buffer)
        try:
            answer = "", getattr(importlib.import_module(module), name)(*pickle.loads(args))
        except Exception as error:
            answer = f"{type(error).__name__}: {error}", None
        answers.write(pickle.dumps(answer))
        answers.flush()


if __name__ == "__main__":
    _serve()
