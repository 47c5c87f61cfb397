"""tileweld cache"""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import click

from tileweld._version import __version__
from tileweld.cli import options
from tileweld.cli.output import amount, counted, note, say, say_json
from tileweld.cli.tensors import writing
from tileweld.compiler import archive
from tileweld.compiler.cache import ENTRY_NAME, KernelCache, cache_folder
from tileweld.compiler.tuning.store import SET_ASIDE, TuningStore
from tileweld.errors import TileweldError


@click.group(no_args_is_help=False)
def command() -> None:
    """Inspect, clear, export or import compiled kernels, programs and tuning results."""


@command.command()
@options.as_json
def info(as_json: bool) -> None:
    """Show where the cache is, and what it holds."""
    cache, store = KernelCache(), TuningStore()
    sizes = [status.st_size for path, status in cache.files() if ENTRY_NAME.fullmatch(path.name)]
    programs = sum(status.st_size for _, status in cache.program_files())
    tuned = Counter(f"{result.device['name']} ({result.device['backend']})" for result in store.results())
    damaged = sum(bool(SET_ASIDE.fullmatch(path.name)) for path in store.files())
    if as_json:
        say_json(
            {
                "folder": str(cache_folder()),
                "kernels": len(sizes),
                "bytes": sum(sizes),
                "program_bytes": programs,
                "limit": cache.limit,
                "tuning_results": tuned.total(),
                "tuned_devices": dict(tuned),
                "set_aside": damaged,
            }
        )
        return
    say(f"Folder: {cache_folder()}")
    say(f"Kernels: {len(sizes):,}, in {amount(sum(sizes))} of at most {amount(cache.limit)}")
    if programs:
        say(f"Programs, with their models' weights: {amount(programs)}, within the same limit")
    say(f"Tuning results: {tuned.total():,}" + (f", and {damaged} damaged and set aside" if damaged else ""))
    for device, count in tuned.items():
        say(f"  {count:,} for {device}")


@command.command()
@click.option("--tuning", "--all", is_flag=True, help="Delete the tuning results too.")
@options.as_json
def clear(tuning: bool, as_json: bool) -> None:
    """Delete the kernels, programs and weights. Tuning results stay unless asked, as does all that isn't Tileweld's."""
    _report("Deleted", archive.clear(cache_folder(), tuning=tuning), f"from {cache_folder()}", as_json)


@command.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--no-weights", is_flag=True, help="Leave out the programs, which hold their models' weights.")
@options.as_json
def export(file: Path, no_weights: bool, as_json: bool) -> None:
    """Write the kernels, the programs with their weights, and the tuning results to one FILE."""
    has_weights = not no_weights and bool(KernelCache().program_files())
    with writing(file, private=has_weights) as target:
        count = archive.export_archive(cache_folder(), target, programs=has_weights)
    _report("Exported", count, f"to {file}", as_json)


@command.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@options.as_json
def import_(file: Path, as_json: bool) -> None:
    """Add an exported FILE to the cache. It holds code that will run, so import only what you trust."""
    try:
        count, writer = archive.import_archive(cache_folder(), file)
    except OSError as error:
        raise TileweldError(
            f"Can't import {file} into {cache_folder()}: {error.strerror or error}. Check both paths"
        ) from None
    if writer != __version__:
        note(f"Note: Tileweld {writer} wrote {file}. Its tuning results apply, but its kernels will be compiled again")
    _report("Imported", count, f"into {cache_folder()}", as_json)


def _report(verb: str, count: archive.Count, where: str, as_json: bool) -> None:
    if as_json:
        say_json({"kernels": count.kernels, "tuning_results": count.tuning_results, "skipped": count.skipped})
        return
    say(f"{verb} {counted(count.kernels, 'kernel')} and {counted(count.tuning_results, 'tuning result')} {where}")
    if count.program_bytes:
        say(f"{verb} {amount(count.program_bytes)} of programs too, which hold their models' weights")
    if count.skipped:
        say(f"Left out {counted(count.skipped, 'file')}: damaged, too large, or not Tileweld's")
