from dataclasses import dataclass

__all__ = ["Provider"]


@dataclass(frozen=True)
class Provider:
    name: str
