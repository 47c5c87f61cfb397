"""Edits a lowered module on its way to a driver.

A driver's cache may know a pipeline by its module alone: NVIDIA's ignores a pipeline's flags. So all that sets two
pipelines apart is written into their modules.
"""

from array import array
from collections.abc import Iterator

from tileweld.plugin import DeviceError
from tileweld_vulkan.spirv.grammar import ENUMS, MAGIC, OPCODES
from tileweld_vulkan.spirv.module import append, string

_HEADER_WORDS = 5
#: The word of the header that is above every id.
_BOUND = 3
_DECORATIONS, _STORAGE_BUFFER = ENUMS["decoration"], ENUMS["storage"]["StorageBuffer"]


def _instructions(words: array) -> Iterator[tuple[int, array]]:
    """Each one's opcode, and all of its words."""
    at = _HEADER_WORDS
    while at < len(words) and (length := words[at] >> 16):
        yield words[at] & 0xFFFF, words[at : at + length]
        at += length


def _position(words: array, name: str) -> int:
    """Where the first instruction of this name starts, or the end of the last instruction."""
    at = _HEADER_WORDS
    for opcode, instruction in _instructions(words):
        if opcode == OPCODES[name]:
            break
        at += len(instruction)
    return at


def _after_modes(words: array) -> int:
    """Where the debug instructions start, which the decorations follow."""
    at = _position(words, "ExecutionMode")
    while at < len(words) and words[at] >> 16 and words[at] & 0xFFFF == OPCODES["ExecutionMode"]:
        at += words[at] >> 16
    return at


def without_names(code: bytes) -> bytes:
    """Names are for readers only. NVIDIA's compiler makes symbols of them, and crashes when two of those collide."""
    if len(code) % 4 or not code.startswith(array("I", [MAGIC]).tobytes()):  # A driver need not check.
        raise DeviceError("A kernel's code is not SPIR-V. Run `tileweld cache clear`, and compile again.")
    words = array("I", code)
    at = _after_modes(words)
    while at < len(words) and words[at] >> 16 and words[at] & 0xFFFF == OPCODES["Name"]:
        del words[at : at + (words[at] >> 16)]
    return words.tobytes()


def with_settings(code: bytes, **settings: object) -> bytes:
    """Notes what a pipeline is created with, in an instruction that has no meaning."""
    note: list[int] = []
    append(note, "SourceExtension", *string(" ".join(f"{name}={value}" for name, value in settings.items())))
    words = array("I", code)
    at = _after_modes(words)
    words[at:at] = array("I", note)
    return words.tobytes()


def with_group_offset(code: bytes, binding: int) -> bytes:
    """Adds to `WorkgroupId` the three words of a buffer at one more binding. The module must have no names left."""
    words = array("I", code)
    decoration = [_DECORATIONS["BuiltIn"], ENUMS["builtin"]["WorkgroupId"]]
    group_id = word = vector = 0
    for opcode, instruction in _instructions(words):
        if opcode == OPCODES["Decorate"] and list(instruction[2:]) == decoration:
            group_id = instruction[1]
        elif opcode == OPCODES["TypeVector"] and instruction[3] == 3:  # No blueprint has three lanes.
            _, vector, word, _ = instruction
    if not group_id:
        return code

    def new_ids(count: int) -> range:
        words[_BOUND] += count
        return range(words[_BOUND] - count, words[_BOUND])

    block, block_pointer, vector_pointer, zero, buffer = new_ids(5)
    decorations: list[int] = []
    append(decorations, "Decorate", block, _DECORATIONS["Block"])
    append(decorations, "MemberDecorate", block, 0, _DECORATIONS["Offset"], 0)
    append(decorations, "MemberDecorate", block, 0, _DECORATIONS["NonWritable"])
    append(decorations, "Decorate", buffer, _DECORATIONS["DescriptorSet"], 0)
    append(decorations, "Decorate", buffer, _DECORATIONS["Binding"], binding)
    append(decorations, "Decorate", buffer, _DECORATIONS["Restrict"])

    edited: list[int] = []
    for opcode, instruction in _instructions(words):
        if opcode == OPCODES["Function"]:
            append(edited, "TypeStruct", block, vector)
            append(edited, "TypePointer", block_pointer, _STORAGE_BUFFER, block)
            append(edited, "TypePointer", vector_pointer, _STORAGE_BUFFER, vector)
            append(edited, "Constant", word, zero, 0)
            append(edited, "Variable", block_pointer, buffer, _STORAGE_BUFFER)
        if opcode == OPCODES["Load"] and instruction[3] == group_id:
            within_slice, pointer, offset = new_ids(3)
            append(edited, "Load", vector, within_slice, group_id)
            append(edited, "AccessChain", vector_pointer, pointer, buffer, zero)
            append(edited, "Load", vector, offset, pointer)
            append(edited, "IAdd", vector, instruction[2], within_slice, offset)
        else:
            edited += instruction
    at = _after_modes(words) - _HEADER_WORDS
    edited[at:at] = decorations
    return (words[:_HEADER_WORDS] + array("I", edited)).tobytes()
