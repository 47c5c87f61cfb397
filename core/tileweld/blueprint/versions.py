"""The instructions in each version of the plugin interface. A plugin meets none that is newer than itself."""

from tileweld.blueprint import ir

#: What each version added: statements by their class, and a `Let` by its operation. A released row never changes.
ADDED = {
    1: """
        Load Store Atomic Declare Read Assign For If Barrier FragmentLoad FragmentStore Copy CopyCommit CopyWait
        AllReduce local_id group_x group_y add sub mul div index_div index_mod fma neg abs min max floor ceil round sqrt
        rsqrt exp log sin cos tanh erf pow and or xor not shl shr lt le eq ne select convert bitcast vector extract
        pack_half unpack_half_low unpack_half_high dot4_i8 dot4_u8 shuffle_xor mma
    """,
    2: "element fragment exp2 greater SquadProduct SquadWait",
}
SINCE = {name: version for version, names in ADDED.items() for name in names.split()}


def is_newer(statement: ir.Statement, interface: int) -> bool:
    """An instruction that no version lists is newer than them all."""
    name = statement.op if isinstance(statement, ir.Let) else type(statement).__name__
    return SINCE.get(name, interface + 1) > interface
