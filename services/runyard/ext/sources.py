"""Sources: where a collection's documents come from."""

from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class SourceDocument:
    # Its extension decides the format.
    name: str
    content: bytes | str
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    name: str
    # Takes the tenant, and yields all its documents. Those that have not changed are not indexed again.
    documents: Callable[[str], AsyncIterable[SourceDocument]]
    # A source carries the operator's credentials, so only these tenants may use it. `*` means all.
    tenants: Sequence[str] = ("default",)
