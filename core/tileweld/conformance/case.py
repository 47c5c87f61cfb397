"""A case of the suite."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tileweld.conformance.trial import Trial


@dataclass(frozen=True)
class Case:
    #: Stable between releases. Its first part is the level, and it seeds the case's data.
    name: str
    body: Callable[[Trial], None] = field(repr=False, compare=False)

    @property
    def level(self) -> str:
        return self.name.partition("/")[0]
