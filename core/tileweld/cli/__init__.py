"""The command line. Each command is a module here with a click `command`, imported only when it is used."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence

import click

from tileweld._version import __version__
from tileweld.cli.output import note
from tileweld.errors import TileweldError

COMMANDS = {
    "devices": "List the devices of every backend.",
    "doctor": "Check each backend, and print the fix for what is missing.",
    "chat": "Chat with a language model.",
    "run": "Run an ONNX model on tensor files.",
    "explain": "Show a model's fused groups and their kernels.",
    "bench": "Time a model, kernel by kernel.",
    "tune": "Search for a model's fastest schedules, and store them.",
    "gemm": "Run, check and time one matrix product.",
    "cache": "Inspect, clear, export or import the cache.",
    "conform": "Run the conformance suite on a backend, or compare several.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="tileweld %(version)s")
@click.pass_context
def tileweld(context: click.Context) -> None:
    """Fuses tensor graphs into few GPU kernels, and runs them through OpenCL or Vulkan."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and gives the exit status: 0, 1 for a failure, 2 for wrong usage, or 130 after Ctrl-C."""
    try:
        with _warnings_as_notes():
            status = tileweld.main(arguments, "tileweld", standalone_mode=False)
        sys.stdout.flush()
        return status if isinstance(status, int) else 0
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "tileweld"
        return _fail(f"{error.format_message().rstrip('.')}. See `{command} --help`", 2)
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        return _fail("Interrupted", 130)
    except BrokenPipeError:
        # The reader has gone. Without this, the flush at exit would fail again, noisily.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except TileweldError as error:
        return _fail(str(error), 1)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except MemoryError:
        return _fail("The host ran out of memory. Free some, or use smaller sizes", 1)


def _fail(message: str, status: int) -> int:
    note(f"Error: {' '.join(message.split())}")
    return status


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "device"):  # Commands name their device in their own output.
            note(f"Warning: {record.getMessage()}")


@contextlib.contextmanager
def _warnings_as_notes() -> Iterator[None]:
    log, handler = logging.getLogger("tileweld"), _Notes(logging.WARNING)
    propagate, log.propagate = log.propagate, False
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = propagate
