"""Pages by key rather than offset, so that the last page costs what the first does."""

import base64
import json
from collections.abc import Sequence
from typing import Any, Protocol

from sqlalchemy import Column, Select, literal, tuple_

from runyard.ext.text import parse_json
from runyard.kit.errors import InvalidArgument
from runyard.kit.sql.database import Database, Record, column_text

DEFAULT_PAGE, MAX_PAGE = 50, 1000


class PageRequest(Protocol):
    page_size: int
    page_token: str


def page_size(request: PageRequest) -> int:
    return min(request.page_size or DEFAULT_PAGE, MAX_PAGE)


async def fetch_page(
    database: Database,
    query: Select[*tuple[Any, ...]],
    order: Sequence[Column[Any]],
    request: PageRequest,
    *,
    descending: bool = False,
) -> tuple[Sequence[Record], str]:
    """One page and the next page's token. The `order` columns must be selected, and unique together."""
    size = page_size(request)
    if position := position_in(request, order):
        key = tuple_(*order)
        last = tuple_(*(literal(value, column.type) for value, column in zip(position, order, strict=True)))
        query = query.where(key < last if descending else key > last)
    rows = await database.fetch(query.order_by(*(c.desc() if descending else c for c in order)).limit(size + 1))
    if len(rows) <= size:
        return rows, ""
    position = [rows[size - 1]._mapping[column] for column in order]
    return rows[:size], base64.urlsafe_b64encode(json.dumps(position).encode()).decode()


def position_in(request: PageRequest, order: Sequence[Column[Any]]) -> list[Any]:
    """Where the page before ended. Empty for the first."""
    if not (token := request.page_token):
        return []
    try:
        pairs = list(zip(parse_json(base64.urlsafe_b64decode(token).decode()), order, strict=True))
        if all(type(value) is column.type.python_type and _storable(value) for value, column in pairs):
            return [value for value, _ in pairs]
    except (ValueError, TypeError):
        pass
    raise InvalidArgument("BAD_PAGE_TOKEN", "page_token is not one that this list gave", fields={"page_token": "bad"})


def _storable(value: str | float) -> bool:
    return value == column_text(value) if isinstance(value, str) else isinstance(value, float) or abs(value) < 2**31
