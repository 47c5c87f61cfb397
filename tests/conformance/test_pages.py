"""Keeps the pages for plugin authors true."""

import dataclasses
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import get_args

import pytest

from tileweld import plugin
from tileweld.blueprint import ir
from tileweld.blueprint.operations import OPERATIONS
from tileweld.cli.conform import command
from tileweld.conformance import cases
from tileweld.conformance.catalog import LEVELS
from tileweld.conformance.switches import SWITCHES

DOCS = Path(__file__).parents[2] / "docs"
BLUEPRINT, CONFORMANCE, PLUGINS = (
    (DOCS / f"{name}.md").read_text() for name in ("blueprint", "conformance", "plugins")
)


def first_column(page, heading):
    rows = page.partition(f"\n| {heading} |")[2].partition("\n\n")[0].splitlines()[2:]
    return [row.split("|")[1].strip(" `") for row in rows]


def fields(kind):
    return [field.name for field in dataclasses.fields(kind)]


def operations_table():
    rows = ["| operation | signature | T | needs | meaning |", "|---|---|---|---|---|"]
    for name, (args, result, scalars, meaning, needs) in OPERATIONS.items():
        signature, text = f"`({', '.join(args)}) → {result}`", re.sub(r"([|*])", r"\\\1", meaning)
        rows.append(f"| `{name}` | {signature} | {', '.join(scalars)} | {needs and f'`{needs}`'} | {text} |")
    return "\n".join(rows)


def test_the_reference_lists_every_operation():
    assert f"\n\n{operations_table()}\n\n" in BLUEPRINT, f"The table should read:\n{operations_table()}"


def test_the_reference_lists_every_statement_field_and_capability():
    statements = [f"{kind.__name__}({', '.join(fields(kind))})" for kind in get_args(ir.Statement)]
    assert first_column(BLUEPRINT, "statement") == statements
    assert first_column(BLUEPRINT, "field of `Blueprint`") == fields(ir.Blueprint)
    assert sorted(first_column(BLUEPRINT, "field")) == sorted(fields(plugin.Capabilities))


def test_everything_public_is_documented():
    assert [name for name in plugin.__all__ if not re.search(rf"\b{name}\b", BLUEPRINT + PLUGINS)] == []


def test_the_suites_page_lists_every_level_switch_and_option():
    assert first_column(CONFORMANCE, "level") == list(LEVELS)
    for level in LEVELS:
        counts = [sum(case.level == level for case in cases(quick=quick)) for quick in (False, True)]
        assert f"| `{level}` | {counts[0]} | {counts[1]} |" in CONFORMANCE
    assert first_column(CONFORMANCE, "switch") == list(SWITCHES)
    assert [each.split()[0] for each in first_column(CONFORMANCE, "option")] == [
        each.opts[0] for each in command.params
    ]


@pytest.mark.tools
@pytest.mark.parametrize(
    "selection",
    [
        ["-k", "runtime/ or instruction/constants or instruction/store or instruction/not or fused/diamond/float16"],
        pytest.param(["--quick"], marks=pytest.mark.full),
    ],
    ids=["some", "quick"],
)
def test_the_guides_backend_passes(tmp_path, selection):
    files = dict(re.findall(r"`([\w./]+)`:\n\n```(?:py|toml)\n(.*?)```", PLUGINS, re.DOTALL))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    conform(tmp_path, tmp_path, "tiny", selection)


@pytest.mark.tools
@pytest.mark.parametrize(
    "selection",
    [
        ["-k", "runtime/ or instruction/barrier or instruction/rounding_order or fused/range/on_the_device"],
        pytest.param(["--quick"], marks=pytest.mark.full),
    ],
    ids=["some", "quick"],
)
def test_the_webgpu_example_passes(tmp_path, selection):
    conform(DOCS.parent / "examples/webgpu_backend", tmp_path, "webgpu", selection)


def conform(package, tmp_path, backend, selection):
    # This is all that installing adds.
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    (metadata := tmp_path / "guide-1.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 1\n")
    entries = "".join(f"{name} = {module}\n" for name, module in project["entry-points"]["tileweld"].items())
    (metadata / "entry_points.txt").write_text(f"[tileweld]\n{entries}")
    arguments = [sys.executable, "-m", "tileweld", "conform", "--backend", backend, *selection]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(package), str(tmp_path)]), "VK_INSTANCE_LAYERS": ""}
    done = subprocess.run(arguments, capture_output=True, text=True, env=environment, timeout=900)
    assert done.returncode == 0 and done.stdout.endswith("PASSED\n"), done.stdout + done.stderr
