"""Runs the examples of the README and the docs, page by page, and those of the last release's.

Every `python` block runs, in one namespace for its page, and so does each line of an `sh` block that starts with
`tileweld`. They run in a folder that holds model.onnx (x: batch×3×8×8 to y), x.npy and shapes.csv. A comment
`<!-- not run: reason -->` on the line before a block exempts it.
"""

import re
import shlex
import sys
from types import ModuleType

import numpy as np
import pytest

from support.samples import ROOT, save_model, seeded
from tileweld.cli import gemm, main
from tileweld.compiler.tuning import search


def examples(page):
    """Gives each example's language, its first line's number, and its text."""
    found, language, start = [], None, 0
    lines = page.read_text().splitlines()
    for number, line in enumerate(lines):
        if not line.startswith("```"):
            continue
        if language is None:
            exempt = any(re.fullmatch(r"<!-- not run: .+ -->", above) for above in lines[max(0, number - 2) : number])
            language, start = "text" if exempt else line[3:].strip(), number + 1
            continue
        text = "\n".join(lines[start:number])
        if language == "python":
            found.append((language, start, text))
        elif language in ("sh", "bash", "shell"):
            commands = text.replace("\\\n", " ").splitlines()
            found += [("sh", start, command) for command in commands if command.startswith("tileweld ")]
        language = None
    return found


def code_of(page):
    return [text for _, _, text in examples(page)]


def has_changed(released):
    """Unless it has, today's page runs the release's examples."""
    today = ROOT / released.name if released.name == "README.md" else ROOT / "docs" / released.name
    return not today.exists() or code_of(today) != code_of(released)


PAGES = [page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if examples(page)]
RELEASED = [
    pytest.param(page, marks=() if has_changed(page) else pytest.mark.full, id=f"{page.parts[-3]}-{page.name}")
    for page in sorted((ROOT / "tests/compatibility").glob("*/examples/*.md"))
]


@pytest.mark.parametrize("page", [*PAGES, *RELEASED], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWELD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TILEWELD_BACKEND", "vulkan-direct")  # The quickest to compile, where a page names none.
    for mode in ("rapid", "normal", "exhaustive"):
        monkeypatch.setitem(search.MODES, mode, search.Mode(1, 60))
    monkeypatch.setattr(gemm, "_EFFORT", dict.fromkeys(gemm._EFFORT, (1, 60)))
    save_model("model.onnx")
    np.save("x.npy", seeded(1, 3, 8, 8))
    (tmp_path / "shapes.csv").write_text("M,N,K,B\n10,50,16,1\n")
    monkeypatch.setitem(sys.modules, "page", module := ModuleType("page"))
    for language, line, text in examples(page):
        if language == "python":
            exec(compile("\n" * line + text, page, "exec"), vars(module))
        else:
            words = shlex.split(re.split(r" [|>] ", text)[0], comments=True)
            assert main(words[1:]) == 0, f"{page.name}, after line {line}: {text}"
