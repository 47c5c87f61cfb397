"""Has a release write what its users may have stored, and copies the examples out of its docs.

With the release's source, and this checkout's tests/, on the Python path:
    python tests/compatibility/record.py RELEASE_TREE FOLDER
"""

import json
import os
import re
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

from support import tuned_graphs
from tileweld.cli import main
from tileweld.compiler.tuning import search
from tileweld.plugin import Timing

TUNED = ("convolutions in float16", "encoder in float16")
CASES = (
    "instruction/sqrt",
    "operator/softmax/rows/float32",
    "operator/matmul/ragged_tiles/int8",
    "fused/diamond/float16",
)
#: A block of code, with the file name or the comment that stands before it.
_EXAMPLE = re.compile(r"(?:`[\w./]+`:\n\n|<!-- not run: .+ -->\n+)?```(?:python|py|toml|sh)\n(?s:.*?)```")


def scripted_clock(_, launches):
    """Ranks schedules by a hash of their code, so that most winners aren't the default."""
    seconds = 1e-3 * (1 + zlib.crc32(launches[0].kernel.code) % 100)
    return Timing(seconds * len(launches), (seconds,) * len(launches))


def record_cache(folder, cache):
    spy, device = tuned_graphs.device()
    spy.clock = scripted_clock
    search.MODES["rapid"] = search.Mode(4, 600)
    programs = {name: tuned_graphs.compiled(name, device, tune="rapid")[1] for name in TUNED}
    schedules = {name: [str(kernel.schedule) for kernel in program.kernels] for name, program in programs.items()}
    (folder / "schedules.json").write_text(json.dumps(schedules, indent=1) + "\n")
    for name in tuned_graphs.OUT_OF_RANGE:
        _, program, feeds = tuned_graphs.out_of_range(name, device)
        program.run(feeds)
    # The four smallest kernels will do.
    for path in sorted((cache / "kernels").iterdir(), key=lambda path: path.stat().st_size)[4:]:
        path.unlink()
    assert main(["cache", "export", str(folder / "cache.zip")]) == 0
    for part in ("tuning", "ranges"):
        shutil.copytree(cache / part, folder / part)


def record_commands(folder, scratch):
    backend = ["--backend", "vulkan-direct"]
    assert main(["conform", *backend, *(f"-k{case}" for case in CASES), "--save", str(folder / "outputs.npz")]) == 0
    (shapes := scratch / "shapes.csv").write_text("M,N,K,B\n10,50,16,1\n")
    assert main(["gemm", *backend, "--shapes", str(shapes), "--output", str(folder / "gemm.json")]) == 0


def record_examples(folder, tree):
    (folder / "examples").mkdir()
    for page in (tree / "README.md", *(tree / "docs").glob("*.md")):
        blocks = _EXAMPLE.findall(page.read_text())
        if any(re.search(r"^(```python|tileweld )", block, re.MULTILINE) for block in blocks):
            (folder / "examples" / page.name).write_text("\n\n".join(blocks) + "\n")


if __name__ == "__main__":
    tree, folder = map(Path, sys.argv[1:])
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TILEWELD_CACHE_DIR"] = scratch
        record_cache(folder, Path(scratch))
        record_commands(folder, Path(scratch))
    record_examples(folder, tree)
