"""Looks up records in files that the operator names."""

import unicodedata
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from runyard.ext import Tool, ToolContext, ToolError, tool
from runyard.ext.text import dump_json
from runyard.kit.errors import StartupError
from runyard.kit.identity import serves
from runyard.kit.settings.tool import Records
from runyard.tool.builtin.record_files import read_records


def _text(value: object) -> str:
    return value if isinstance(value, str) else dump_json(value)


def _folded(value: object) -> str:
    """The same for values that a person would call the same, such as 7.0 and "7", or "Tea " and "tea"."""
    text = _text(int(value) if isinstance(value, float) and value.is_integer() else value)
    return unicodedata.normalize("NFKC", text).strip().casefold()


class Table:
    def __init__(self, settings: Records, max_bytes: int) -> None:
        self.settings = settings
        try:
            self._records = read_records(settings.file, max_bytes)
            self.fields = list(dict.fromkeys(name for record in self._records for name in record))
            if (owner := settings.user_field) and self._records and owner not in self.fields:
                raise ValueError(f"no record has the user_field {owner!r}; its fields are {self.fields[:30]}")
        except ValueError as error:
            raise StartupError(f"{settings.file} (tools.records): {error}") from None

    def find(self, user: str, where: dict[str, Any], query: str) -> list[dict[str, Any]]:
        found = self._records
        if owner := self.settings.user_field:
            found = [record for record in found if record.get(owner) is not None and _text(record[owner]) == user]
        for name, wanted in zip(where, map(_folded, where.values()), strict=True):
            found = [record for record in found if name in record and _folded(record[name]) == wanted]
        for word in set(_folded(query).split()):
            found = [record for record in found if any(word in _folded(value) for value in record.values())]
        return found


def record_tool(files: Sequence[Records], max_bytes: int) -> Tool:
    tables = [Table(settings, max_bytes) for settings in files]

    # Tables differ by tenant, so the description names none and the tool lists them.
    @tool(effect="read", tenants=[tenant for settings in files for tenant in settings.tenants])
    def record_lookup(
        call: ToolContext,
        table: str = "",
        where: dict[str, Any] = {},  # noqa: B006 (pydantic copies it)
        query: Annotated[str, Field(max_length=200)] = "",
        limit: Annotated[int, Field(ge=1, le=100)] = 10,
    ) -> object:
        """Looks up records, such as orders or customers. With no arguments, lists the tables and their fields.

        Args:
            table: Where to look. By default, in all tables.
            where: Fields and the values that they must have.
            query: Words that must appear somewhere in the record.
            limit: The most records to give from each table.
        """
        own = [each for each in tables if serves(each.settings.tenants, call.tenant)]
        listing = [
            {"table": each.settings.name, "about": each.settings.description, "fields": each.fields} for each in own
        ]
        if not (table or where or query):
            return listing
        chosen = [each for each in own if table in ("", each.settings.name) and where.keys() <= set(each.fields)]
        if not chosen:
            raise ToolError(f"No table has that name and those fields. The tables are: {dump_json(listing)}")
        found = [(each.settings.name, each.find(call.user, where, query)) for each in chosen]
        return [{"table": name, "matches": len(records), "records": records[:limit]} for name, records in found]

    return record_lookup
