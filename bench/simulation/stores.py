"""The database and the bus, as a replica reaches them over a network that may fail."""

import asyncio
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Row, create_engine
from sqlalchemy.ext.compiler import compiles

from bench.simulation.kernel import EPOCH, Kernel
from runyard.kit.bus.local import LocalBus
from runyard.kit.errors import Outage
from runyard.kit.sql import Database, now
from runyard.kit.sql.database import rows_of
from runyard.kit.sql.migrate import upgrade
from runyard.orchestrator.engine import log

_ROW = "new.run_id, new.sequence, new.batch"
_SHOW = "CREATE TEMP TRIGGER on_{0} AFTER {0} ON run_log BEGIN SELECT seen({1}, {2}); END"
TRIGGERS = _SHOW.format("INSERT", _ROW, "FALSE"), _SHOW.format("UPDATE", _ROW, "new.batch = old.batch")


@compiles(now, "sqlite")
def _virtual_now(*_, **__):
    return "virtual_now()"


class _Connection(Connection):
    def __init__(self, engine, log_rows):
        super().__init__(engine)
        self._log_rows = log_rows

    def execute(self, statement, *args, **options):
        before, result = len(self._log_rows), super().execute(statement, *args, **options)
        if statement is log._APPEND and len(self._log_rows) == before:
            Kernel.current.count("path: append refused")
        return result


class _Prepared:
    """A statement that comes again and again goes straight to the driver, as the SQL that SQLAlchemy made of it."""

    def __init__(self, connection, statement, parameters):
        self._compiled = statement.compile(dialect=connection.dialect, column_keys=list(parameters))
        self._driver, self._columns = connection.connection.driver_connection, None
        self._constants = {name: bind.effective_value for bind, name in self._compiled.bind_names.items()}

    def rows(self, connection, statement, parameters):
        if columns := self._columns:
            values = self._constants | parameters
            found = self._driver.execute(self._compiled.string, [values[name] for name in self._compiled.positiontup])
            return [Row(columns, columns._effective_processors, columns._key_to_index, row) for row in found]
        result = connection.execute(statement, parameters)
        if result.returns_rows and not (self._compiled.post_compile_params or self._compiled.prefetch):
            self._columns = result._metadata
        return result.all() if result.returns_rows else ()


class Storage:
    """One SQLite database in memory, which runs one transaction at a time. It shows each commit to the log."""

    def __init__(self):
        self._log_rows, self._prepared = [], WeakKeyDictionary()
        self.connection = _Connection(create_engine("sqlite://", isolation_level="AUTOCOMMIT"), self._log_rows)
        self._driver = self.connection.connection.driver_connection
        self._driver.create_function("virtual_now", 0, lambda: EPOCH + Kernel.current.now, deterministic=True)
        self._driver.create_function("seen", 4, lambda *row: self._log_rows.append(row))
        self._driver.execute("PRAGMA foreign_keys=ON")

    def make_tables(self):
        upgrade(self.connection)
        for trigger in TRIGGERS:
            self._driver.execute(trigger)

    @contextmanager
    def borrowed(self):
        """Undoes all that a schedule wrote. That is far quicker than a new copy, which prepares each statement anew."""
        self._driver.execute("BEGIN")
        try:
            yield
        finally:
            self._driver.execute("ROLLBACK")

    def rows_of(self, statement, parameters, connection):
        parameters = dict(parameters or {})
        # Appends stay on the connection, which counts those that are refused.
        if statement is log._APPEND or statement not in self._prepared:
            self._prepared[statement] = {}
            return rows_of(connection, statement, parameters)
        forms, names = self._prepared[statement], tuple(parameters)
        if names not in forms:
            forms[names] = _Prepared(connection, statement, parameters)
        return forms[names].rows(connection, statement, parameters)

    def apply(self, work, commit=True):
        """Gives the work's result, and the rows that it put in the log."""
        self._log_rows.clear()
        self._driver.execute("SAVEPOINT work")
        try:
            result = work(self.connection)
            if not commit:
                raise unreachable()
            return result, list(self._log_rows)
        except Exception:
            self._driver.execute("ROLLBACK TO work")
            raise
        finally:
            self._driver.execute("RELEASE work")


def unreachable():
    return Outage("STORE_UNAVAILABLE", "the database cannot be used")


class RemoteDatabase(Database):
    def __init__(self, replica, *, shared):
        # From this the services know whether they are alone.
        self.postgres = shared
        self._replica, self._cluster, self._kernel = replica, replica.cluster, replica.kernel

    async def fetch(self, statement, parameters=None):
        return await self._ask(partial(self._cluster.storage.rows_of, statement, parameters), "query")

    async def execute(self, statement, parameters=None):
        return await self._ask(partial(self._cluster.storage.rows_of, statement, parameters), "write")

    async def transact(self, work):
        return await self._ask(work, "transaction")

    def _ask(self, work, kind):
        replica, cluster, kernel, done = self._replica, self._cluster, self._kernel, asyncio.Future()

        def settle(result, error):
            if not done.done():
                done.set_exception(error) if error else done.set_result(result)

        def reply(result=None, error=None):
            replica.call_later(cluster.latency(f"{kind}'s reply", replica), settle, result, error)

        def arrive():
            if cluster.is_down("database"):
                return reply(error=unreachable())
            commit = not cluster.mishap(f"{kind} fails", replica)
            try:
                result, log_rows = cluster.storage.apply(work, commit)
            except Exception as error:
                return reply(error=error)
            for row in log_rows:
                cluster.logged(replica, *row)
            if kind != "query" and cluster.mishap(f"{kind} commits and its reply is lost", replica):
                return reply(error=unreachable())
            if kind == "transaction" or log_rows:
                cluster.moment(replica)
            return reply(result)

        delay = cluster.latency(kind, replica)
        # A single statement that is on its way to a server needs its process no longer. A transaction does.
        on_its_own = self.postgres and kind != "transaction"
        if on_its_own and kind == "write" and cluster.mishap("write lands after its connection broke", replica):
            reply(error=unreachable())
            delay += cluster.duration()
        (kernel.world if on_its_own else replica).call_later(delay, arrive)
        return done

    async def vet(self):
        pass

    async def has_room(self):
        return True

    async def close(self):
        pass


class RemoteBus(LocalBus):
    """Like Redis, it drops messages while it is down, and values and limits then fall back to this process."""

    def __init__(self, replica):
        super().__init__()
        self._replica, self._cluster, self._last_due = replica, replica.cluster, 0.0

    def _send(self, receivers, receive):
        if not self._cluster.is_down("bus"):
            delay = self._cluster.latency("bus message", self._replica)
            self._last_due = max(self._last_due, self._replica.time() + delay)
            for receiver in receivers:
                receiver.call_at(self._last_due, receive, receiver.bus)

    async def enqueue(self, item):
        self._send([self._cluster.any_orchestrator()], lambda bus: bus._queue.put_nowait(item))

    def publish(self, topic, message):
        listeners = [each for each in self._cluster.replicas if topic in each.bus._listeners]
        self._send(listeners, lambda bus: LocalBus.publish(bus, topic, message))

    @property
    def _shared(self):
        return super() if self._cluster.is_down("bus") else self._cluster.shared_values

    async def take(self, key, limit, seconds):
        return await self._shared.take(key, limit, seconds)

    async def put(self, key, value, seconds):
        await self._shared.put(key, value, seconds)

    async def get(self, keys):
        return await self._shared.get(keys)
