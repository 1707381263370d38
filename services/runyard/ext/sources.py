from dataclasses import dataclass

__all__ = ["Source"]


@dataclass(frozen=True)
class Source:
    name: str
