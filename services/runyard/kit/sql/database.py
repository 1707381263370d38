"""The interface that both databases offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypeVar

from sqlalchemy import Connection, Double, Executable, MetaData, Row
from sqlalchemy.dialects import postgresql
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from runyard.ext.text import clean

T = TypeVar("T")
Record: TypeAlias = Row[*tuple[Any, ...]]
Parameters: TypeAlias = Mapping[str, Any] | None
# Raises Outage if this process must not use the database as it is now.
Vet: TypeAlias = Callable[[Connection], None]

metadata = MetaData()

# SQLite took its ON CONFLICT syntax from PostgreSQL, so one construct serves both.
upsert = postgresql.insert


class now(FunctionElement[float]):
    """The database's clock, in seconds since 1970. Replicas' clocks may disagree, so leases use this one."""

    type = Double()
    inherit_cache = True


@compiles(now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(now, "postgresql")
def _postgres_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


class Database(ABC):
    """A write is durable once it returns, and goes on even if its caller is cancelled.

    Every method raises Outage if the database is down or full; a write may then have happened or not.
    Build a hot statement once, with `bindparam`: building one costs more than running it.
    """

    postgres: bool
    # The storage refused a write, and nobody has shown since that it takes them again.
    write_failed = False

    @abstractmethod
    async def fetch(self, statement: Executable, parameters: Parameters = None) -> Sequence[Record]:
        """Runs a query."""

    async def fetch_one(self, statement: Executable, parameters: Parameters = None) -> Record | None:
        rows = await self.fetch(statement, parameters)
        return rows[0] if rows else None

    @abstractmethod
    async def execute(self, statement: Executable, parameters: Parameters = None) -> Sequence[Record]:
        """Runs one write, and gives the rows of its RETURNING clause."""

    async def execute_first(self, statement: Executable, parameters: Parameters = None) -> Sequence[Record]:
        """Like `execute`, for a heartbeat: it waits for no connection behind other work, and may be sent twice."""
        return await self.execute(statement, parameters)

    @abstractmethod
    async def transact(self, work: Callable[[Connection], T]) -> T:
        """Runs a quick function as one transaction, perhaps on another thread. If it raises, nothing is kept.

        PostgreSQL runs these side by side at READ COMMITTED, so lock what you read or write conditionally.
        """

    @abstractmethod
    async def vet(self) -> None:
        """Looks again at whether this process may use the database."""

    @abstractmethod
    async def has_room(self) -> bool:
        """False where it is known, without trying, that writes would fail."""

    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def column_text(text: str) -> str:
    """Replaces NUL and lone surrogates, which PostgreSQL cannot store as text."""
    return clean(text).replace("\0", "\ufffd")


def rows_of(connection: Connection, statement: Executable, parameters: Parameters) -> Sequence[Record]:
    result = connection.execute(statement, parameters)
    return result.all() if result.returns_rows else ()
