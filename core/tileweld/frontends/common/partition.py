"""Divides a model at its graph breaks into stages for the device, and steps for the host between them.

Each node goes to the earliest level that it can. The even levels are the device's, and the odd ones the host's. The
model's inputs are at level -1.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Generic, Literal, NamedTuple, TypeVar

Node = TypeVar("Node", bound=Hashable)
Name = TypeVar("Name", bound=Hashable)
#: The last two belong to no level, and are repeated wherever they are needed. The host can compute what may be
#: "anywhere", such as arithmetic on sizes. It gets a "constant" from a stage that comes before all others.
Place = Literal["device", "host", "anywhere", "constant"]


class Piece(NamedTuple, Generic[Node, Name]):
    """A stage, or one step on the host with the floating nodes that it needs."""

    nodes: list[Node]
    inputs: list[Name]
    outputs: list[Name]
    on_host: bool
    #: For a stage, the values that the run stops to read before it.
    breaks: list[str]


class Partition(Generic[Node, Name]):
    def __init__(self) -> None:
        #: In the order that the nodes were added.
        self.levels: dict[Node, int] = {}
        self.places: dict[Node, Place] = {}
        self._reads: dict[Node, Collection[Name]] = {}
        self._makes: dict[Node, Collection[Name]] = {}
        self._makers: dict[Name, Node] = {}
        self._breaks: dict[int, list[str]] = defaultdict(list)
        self._latest_in_order = -1

    def add(
        self,
        node: Node,
        reads: Collection[Name],
        makes: Collection[Name],
        place: Place,
        by_value: Mapping[Name, str] | None = None,
        in_order: bool = False,
    ) -> None:
        """Takes the nodes with their operands first.

        `by_value` has the operands that must be known to compile it, each with words for the break that it may cause.
        Host steps that are `in_order`, such as draws of random numbers, don't pass one another.
        """
        level = max(map(self._level_of, reads), default=-1)
        if place == "host":
            level |= 1
            if in_order:
                level = self._latest_in_order = max(level, self._latest_in_order)
        elif place == "device" or by_value:
            level += level % 2
            if late := [why for name, why in (by_value or {}).items() if self._level_of(name) == level]:
                level += 2
                self._breaks[level].append(late[0])
        self.levels[node], self.places[node], self._reads[node], self._makes[node] = level, place, reads, makes
        self._makers.update(dict.fromkeys(makes, node))

    def _level_of(self, name: Name) -> int:
        return self.levels[self._makers[name]] if name in self._makers else -1

    def place_of(self, name: Name) -> Place:
        return self.places[self._makers[name]] if name in self._makers else "host"

    @property
    def has_breaks(self) -> bool:
        return any(place == "host" or self.levels[node] > 0 for node, place in self.places.items())

    def pieces(self, outputs: Iterable[Name]) -> list[Piece[Node, Name]]:
        """In the order to run them."""
        members: dict[int, list[Node]] = defaultdict(list)
        for node, level in self.levels.items():
            if self.places[node] in ("device", "host"):
                members[level].append(node)
        order = {node: number for number, node in enumerate(self.levels)}
        wanted, pieces = set(outputs), []

        def add_piece(own: list[Node], on_host: bool, breaks: list[str]) -> None:
            nodes = sorted(self._with_floating(own, on_host), key=order.__getitem__)
            made = {name for node in nodes for name in self._makes[node]}
            read = dict.fromkeys(name for node in nodes for name in self._reads[node])
            inputs = [name for name in read if name not in made]
            given = [name for node in own for name in self._makes[node] if name in wanted]
            pieces.append(Piece(nodes, inputs, given, on_host, breaks))
            wanted.update(inputs)

        for level in sorted(members, reverse=True):
            if level % 2:
                for node in reversed(members[level]):
                    add_piece([node], True, [])
            else:
                add_piece(members[level], False, self._breaks[level])
        constants = (node for node, place in self.places.items() if place == "constant")
        if needed := [node for node in constants if not wanted.isdisjoint(self._makes[node])]:
            add_piece(needed, False, [])
        return pieces[::-1]

    def _with_floating(self, nodes: list[Node], on_host: bool) -> set[Node]:
        floating = ("anywhere",) if on_host else ("anywhere", "constant")
        found, pending = set(nodes), list(nodes)
        while pending:
            more = {self._makers[name] for name in self._reads[pending.pop()] if self.place_of(name) in floating}
            pending += more - found
            found |= more
        return found
