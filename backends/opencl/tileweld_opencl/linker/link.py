"""Turns one position-independent x86-64 ELF object into a shared library. Run as a script, with `ld`'s arguments."""

import os
import struct
import sys
from collections import namedtuple

Section = namedtuple("Section", "name type flags address offset size link info alignment entry_size")
Symbol = namedtuple("Symbol", "name info other section value size")

_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SECTION, _SYMBOL, _RELOCATION = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")
_PAGE, _SEGMENTS = 4096, 4
# The names below are the ELF specification's and the x86-64 ABI's.
SHT_SYMTAB, SHT_RELA, SHT_NOBITS, SHF_WRITE, SHF_ALLOC = 2, 4, 8, 1, 2
PT_LOAD, PT_DYNAMIC, PT_GNU_STACK, PF_X, PF_W, PF_R = 1, 2, 0x6474E551, 1, 2, 4
DT_NULL, DT_NEEDED, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ, DT_RELAENT, DT_STRSZ, DT_SYMENT = (
    0,
    1,
    *range(4, 12),
)
R_64, R_PC32, R_PLT32, R_GOTPCREL, R_GOTPCRELX, R_REX_GOTPCRELX = 1, 2, 4, 9, 41, 42
_THROUGH_GOT = (R_GOTPCREL, R_GOTPCRELX, R_REX_GOTPCRELX)


def link(source: bytes) -> bytes:
    """Every symbol gets a dynamic symbol and a GOT entry, so that the system's loader does most of the work."""
    identity, _, machine, *_, table, _, _, _, _, _, count, _ = _HEADER.unpack_from(source)
    sections = [Section(*_SECTION.unpack_from(source, table + n * _SECTION.size)) for n in range(count)]

    def contents(section: Section) -> bytes:
        return bytes(section.size) if section.type == SHT_NOBITS else source[section.offset :][: section.size]

    symbol_table = next(section for section in sections if section.type == SHT_SYMTAB)
    symbols = [Symbol(*fields) for fields in _SYMBOL.iter_unpack(contents(symbol_table))]
    names = contents(sections[symbol_table.link])
    image = bytearray(_HEADER.size + _SEGMENTS * _SEGMENT.size)

    def place(data: bytes, alignment: int = 16) -> int:
        """Appends to the file, where offsets are also addresses."""
        image.extend(bytes(-len(image) % max(alignment, 1)) + data)
        return len(image) - len(data)

    def place_sections(writable: bool) -> dict[int, int]:
        wanted = SHF_ALLOC | SHF_WRITE * writable
        chosen = [
            (n, section) for n, section in enumerate(sections) if section.flags & (SHF_ALLOC | SHF_WRITE) == wanted
        ]
        return {n: place(contents(section), section.alignment) for n, section in chosen}

    starts = place_sections(writable=False)
    stubs = place(bytes(8 * len(symbols)))
    got = place(bytes(8 * len(symbols)), _PAGE)
    starts |= place_sections(writable=True)

    # A call to another library goes to a stub: jmp *entry(%rip).
    for n in range(len(symbols)):
        struct.pack_into("<BBi", image, stubs + 8 * n, 0xFF, 0x25, got - stubs - 6)
    addresses = [starts[s.section] + s.value if s.section in starts else stubs + 8 * n for n, s in enumerate(symbols)]
    deferred = set()
    for section in sections:
        if section.type == SHT_RELA and section.info in starts:
            for offset, kind, n, addend in _RELOCATION.iter_unpack(contents(section)):
                position = starts[section.info] + offset
                if kind == R_64:
                    deferred.add((position, R_64, n, addend))
                    continue
                if kind not in (R_PC32, R_PLT32, *_THROUGH_GOT):
                    raise ValueError(f"relocation type {kind} is not supported")
                if kind in _THROUGH_GOT or symbols[n].section not in starts:
                    deferred.add((got + 8 * n, R_64, n, 0))
                target = got + 8 * n if kind in _THROUGH_GOT else addresses[n]
                struct.pack_into("<i", image, position, target + addend - position)

    dynamic_symbols = (
        s._replace(value=address if s.section in starts else 0) for s, address in zip(symbols, addresses, strict=True)
    )
    # The hash table has one bucket, which chains all the symbols.
    chains = [1, len(symbols), len(symbols) - 1, 0, *range(len(symbols) - 1)]
    strings = names + b"libm.so.6\0"
    entries = {
        DT_NEEDED: len(names),
        DT_HASH: place(struct.pack(f"<{len(chains)}I", *chains)),
        DT_STRTAB: place(strings),
        DT_STRSZ: len(strings),
        DT_SYMTAB: place(b"".join(_SYMBOL.pack(*symbol) for symbol in dynamic_symbols)),
        DT_SYMENT: _SYMBOL.size,
        DT_RELA: place(b"".join(_RELOCATION.pack(*relocation) for relocation in sorted(deferred))),
        DT_RELASZ: len(deferred) * _RELOCATION.size,
        DT_RELAENT: _RELOCATION.size,
        DT_NULL: 0,
    }
    dynamic = place(b"".join(struct.pack("<qQ", *entry) for entry in entries.items()))
    segments = [
        (PT_LOAD, PF_R | PF_X, 0, got, _PAGE),
        (PT_LOAD, PF_R | PF_W, got, len(image) - got, _PAGE),
        (PT_DYNAMIC, PF_R | PF_W, dynamic, len(image) - dynamic, 8),
        (PT_GNU_STACK, PF_R | PF_W, 0, 0, 16),
    ]
    shared_object, version = 3, 1
    sizes = (_HEADER.size, _SEGMENT.size, _SEGMENTS, 0, 0, 0)
    _HEADER.pack_into(image, 0, identity, shared_object, machine, version, 0, _HEADER.size, 0, 0, *sizes)
    for n, (kind, flags, start, size, alignment) in enumerate(segments):
        _SEGMENT.pack_into(
            image, _HEADER.size + n * _SEGMENT.size, kind, flags, start, start, start, size, size, alignment
        )
    return bytes(image)


def main(arguments: list[str]) -> None:
    objects = [argument for argument in arguments if argument.endswith(".o")]
    # A build that another thread starts meanwhile finds this script too, and gets the real linker, if there is one.
    if len(objects) != 1 or not objects[0].endswith(".so.o"):
        os.execvp("ld", ["ld", *arguments])
    with open(objects[0], "rb") as source, open(arguments[arguments.index("-o") + 1], "wb") as target:
        target.write(link(source.read()))


if __name__ == "__main__":
    main(sys.argv[1:])
