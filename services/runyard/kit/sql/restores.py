"""Notices that a database may have lost commits."""

from sqlalchemy import Connection, select

from runyard.kit.sql.tables import lineage


def restored_at(connection: Connection) -> float | None:
    """When the database was last found to be restored, on its own clock. What was due before may have been done."""
    return connection.scalar(select(lineage.c.restored_at))
