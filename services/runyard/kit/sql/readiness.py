"""Whether a database can take new work."""

import os

from runyard.kit.errors import Outage
from runyard.kit.ids import new_id
from runyard.kit.sql.database import Database
from runyard.kit.sql.formats import IN_THIS_FORMAT
from runyard.kit.sql.restores import no_unnoticed_restore
from runyard.kit.sql.tables import write_probes

# More than the gaps that a full disk leaves in the database's own files.
PROBE_BYTES = 256 * 1024
_AS_EXPECTED = IN_THIS_FORMAT.where(no_unnoticed_restore())


async def check_ready(database: Database) -> None:
    """Raises Outage if it cannot. A healthy database is only read, so an idle process writes nothing."""
    # Every process asks this every two seconds, and one statement costs a fifth of a full look.
    if not await database.fetch_one(_AS_EXPECTED):
        await database.vet()
    if not await database.has_room():
        raise Outage("STORE_UNAVAILABLE", "the database's disk is full, or the database is read-only")
    if database.write_failed:
        await database.execute(write_probes.insert().values(id=new_id("probe"), filler=os.urandom(PROBE_BYTES)))
        await database.execute(write_probes.delete())
        database.write_failed = False
