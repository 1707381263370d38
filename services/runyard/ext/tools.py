from dataclasses import dataclass

__all__ = ["Tool"]


@dataclass(frozen=True)
class Tool:
    name: str
