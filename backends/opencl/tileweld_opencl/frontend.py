"""Gets PTX from NVIDIA's OpenCL compiler, in as little of its time as possible.

That compiler takes one program at a time, about 40 ms for an empty one, and as long again to assemble each kernel. So
the sources that are waiting go in together, and each kernel starts with an `exit`, which leaves nothing to assemble.
`Assembler` does that later, on all cores.
"""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

_ENTRY = re.compile(r"\n(?=(?:\.visible )?\.entry )")
_EXIT = "exit; // for now"


def joined(sources: Sequence[str]) -> str:
    """Each source is paragraphs, of which its kernel is the last."""
    helpers, kernels = dict[str, None](), []
    for number, source in enumerate(sources):
        *others, kernel = source.split("\n\n")
        helpers |= dict.fromkeys(others)
        kernel = kernel.replace("\nvoid tw_", f"\nvoid tw{number}_", 1)
        kernels.append(kernel.replace(") {\n", f') {{\n  asm volatile("{_EXIT}");\n', 1))
    return "\n\n".join([*helpers, *kernels])


def split(ptx: str, count: int) -> list[str]:
    """Gives each kernel of `joined` sources with all that they share, as it would be without its `exit`."""
    shared, *parts = _ENTRY.split(ptx.rstrip("\0").partition("\n.metadata_section")[0].replace(_EXIT, ""))
    entries = {}
    for part in parts:
        entry, _, after = part.partition("\n}\n")
        prefix = entry[entry.index(" tw") + 1 : entry.index("_") + 1]
        entries[prefix], shared = entry.removesuffix("\n}"), f"{shared}\n{after}"
    return [f"{shared}\n{entries[f'tw{number}_']}\n}}\n" for number in range(count)]


class Frontend:
    def __init__(self, compile_source: Callable[[str], bytes]) -> None:
        self._compile = compile_source
        self._lock = threading.Lock()
        self._waiting: list[tuple[str, Future[bytes | None]]] = []

    def ptx(self, source: str) -> bytes | None:
        """It may be called from any thread. Gives None if the compiler failed, perhaps on another source."""
        own: Future[bytes | None] = Future()
        self._waiting.append((source, own))
        with self._lock:
            if not own.done():
                batch = [self._waiting.pop() for _ in range(len(self._waiting))]
                try:
                    parts = split(self._compile(joined([source for source, _ in batch])).decode(), len(batch))
                    for (_, future), part in zip(batch, parts, strict=True):
                        future.set_result(part.encode())
                finally:
                    for _, future in (each for each in batch if not each[1].done()):
                        future.set_result(None)
        return own.result()
