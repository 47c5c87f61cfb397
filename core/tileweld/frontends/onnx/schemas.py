"""Looks up an operator's signature in the onnx package, for the opsets that Tileweld converts."""

import functools

from onnx import defs

FIRST_OPSET = 7
#: The converters follow the operators' definitions up to here.
LAST_OPSET = 29


@functools.lru_cache(maxsize=1024)
def find(op_type: str, opset: int) -> defs.OpSchema | None:
    """None if the operator isn't in that opset, or has a meaning there that the converters don't follow.

    An opset outside the range will do for an operator whose definition is the same as at the range's end.
    """
    if opset > max(LAST_OPSET, defs.onnx_opset_version()):
        return None
    try:
        schema = defs.get_schema(op_type, max(opset, FIRST_OPSET))
    except defs.SchemaError:
        return None
    return schema if schema.since_version <= min(opset, LAST_OPSET) else None
