"""The signatures of the operators that Tileweld converts, in each opset.

They are kept in schemas.json, so that loading a model needn't import onnx, nor depend on its version.
After adding a converter, write that file again with `python -m tileweld.frontends.onnx.schemas`.
"""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

FIRST_OPSET = 7
#: The converters follow the operators' definitions up to here.
LAST_OPSET = 29

_FILE = Path(__file__).with_name("schemas.json")


class Schema(NamedTuple):
    since: int
    #: The least and the greatest number.
    inputs: list[int]
    outputs: list[int]
    #: Each one's `AttributeProto` type.
    attributes: dict[str, int]
    required: list[str]


@functools.cache
def stored() -> dict[str, list[Schema]]:
    return {name: [Schema(*row) for row in rows] for name, rows in json.loads(_FILE.read_bytes()).items()}


def find(op_type: str, opset: int) -> Schema | None:
    """None if the operator isn't in that opset, or has a meaning there that the converters don't follow."""
    if opset > LAST_OPSET:
        from onnx import defs

        if opset > defs.onnx_opset_version() or defs.get_schema(op_type, opset).since_version > LAST_OPSET:
            return None
    return next((schema for schema in reversed(stored()[op_type]) if schema.since <= opset), None)


def from_onnx(op_type: str) -> list[Schema]:
    """Asks the onnx package. Versions whose signature is that of the one before are left out."""
    from onnx import defs

    found: list[Schema] = []
    for opset in range(FIRST_OPSET, LAST_OPSET + 1):
        try:
            s: Any = defs.get_schema(op_type, opset)
        except defs.SchemaError:
            continue
        attributes = {name: attribute.type.value for name, attribute in sorted(s.attributes.items())}
        required = [name for name in attributes if s.attributes[name].required]
        schema = Schema(s.since_version, [s.min_input, s.max_input], [s.min_output, s.max_output], attributes, required)
        if not found or found[-1][1:] != schema[1:]:
            found.append(schema)
    return found


if __name__ == "__main__":
    from tileweld.frontends.onnx.converters import CONVERTERS
    from tileweld.frontends.onnx.functions import FUNCTIONS

    found = {name: from_onnx(name) for name in sorted(CONVERTERS | FUNCTIONS)}
    lines = (f"  {json.dumps(name)}: {json.dumps(rows)}" for name, rows in found.items() if rows)
    _FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
