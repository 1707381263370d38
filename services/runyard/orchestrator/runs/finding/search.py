"""Picks the runs for one page of `ListRuns`.

It walks down the shortest list that holds them all, and looks each run up to see whether it passes the other filters.
Those look-ups are scalar subqueries, which no planner turns into a join that reads a whole table.
"""

import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import ColumnElement, Select, Table, func, literal, select

from runyard.kit.errors import InvalidArgument
from runyard.kit.identity import Caller
from runyard.kit.ids import first_id
from runyard.kit.messages import seconds_of
from runyard.kit.sql import Database, Record
from runyard.kit.sql.paging import fetch_page, page_size, position_in
from runyard.orchestrator.engine.tables import runs
from runyard.orchestrator.runs.finding import texts
from runyard.orchestrator.runs.finding.tables import run_terms, run_texts
from runyard.orchestrator.runs.finding.terms import HOUR, terms_wanted, under_way_at
from runyard.v1.orchestrator_pb2 import ListRunsRequest
from runyard.v1.run_pb2 import RUN_PURPOSE_ORDINARY

# How far down each term's list is looked, to tell which is the sparsest.
SAMPLE = 200
# Text that is common fills a page from this many runs. Rarer text is left to the index of trigrams.
RECENT = 5000
_VERSION, _ID = re.compile(r"(.+)@(\d{1,9})"), re.compile(r"r|ru|run|run_[0-9a-f]*")
_AFTER_ALL_IDS = "run_g"


@dataclass(frozen=True)
class _Stretch:
    """The runs with all these terms, whose ids are from `start` and before `end`."""

    terms: frozenset[int]
    start: str
    end: str


def _has_row(table: Table, *where: ColumnElement[bool]) -> ColumnElement[bool]:
    return select(literal(1)).select_from(table).where(*where).correlate_except(table).scalar_subquery().is_not(None)


class Search:
    def __init__(self, database: Database, caller: Caller, request: ListRunsRequest) -> None:
        if request.HasField("agent_version") and not request.agent:
            raise InvalidArgument("BAD_REQUEST", "agent_version needs an agent", fields={"agent": "missing"})
        self._database, self._caller, self._request = database, caller, request
        # Two users may pick the same conversation id, so one alone means the caller's.
        own = request.conversation_id or caller.user != caller.actor or not caller.is_admin
        self._user = caller.subject(request.user) if request.user or own else ""
        self._terms = frozenset(terms_wanted(caller.tenant, self._user, request))
        self._words = texts.searchable(request.query)

    @property
    def needs_index(self) -> bool:
        return bool(self._terms or self._words or self._request.HasField("since"))

    async def page(self, rows: Select[*tuple[Any, ...]]) -> tuple[Sequence[Record], str]:
        """`rows` selects from `runs`."""
        database, request = self._database, self._request
        if request.conversation_id:
            query = rows.where(*self._in_conversation())
            return await fetch_page(database, query, [runs.c.turn], request, descending=True)
        ids = {run_id async for some in self._candidates() for run_id in some}
        return await fetch_page(database, rows.where(runs.c.id.in_(ids)), [runs.c.id], request, descending=True)

    def _listed(self) -> list[ColumnElement[bool]]:
        """The filters that an index of `runs` serves."""
        wanted = {"tenant": self._caller.tenant, "user_id": self._user, "state": self._request.state}
        return [runs.c[name] == value for name, value in wanted.items() if value]

    def _passes(self) -> list[ColumnElement[bool]]:
        caller, request, filters = self._caller, self._request, self._listed()
        if not caller.is_admin:
            filters.append(func.coalesce(runs.c.copied_from, caller.user) == caller.user)
        if request.purpose == RUN_PURPOSE_ORDINARY:
            filters.append(runs.c.copied_from.is_(None))
        if request.HasField("since"):
            filters.append(runs.c.ended_at >= seconds_of(request.since))
        if request.HasField("until"):
            filters.append(runs.c.ended_at < seconds_of(request.until))
        return filters

    def _has_terms(self, run_id: ColumnElement[str], terms: frozenset[int]) -> list[ColumnElement[bool]]:
        return [_has_row(run_terms, run_terms.c.term == term, run_terms.c.run_id == run_id) for term in terms]

    def _has_words(self, run_id: ColumnElement[str]) -> ColumnElement[bool]:
        return _has_row(run_texts, run_texts.c.run_id == run_id, texts.holds(self._database, self._words))

    def _version_named(self) -> frozenset[int] | None:
        if not (named := _VERSION.fullmatch(self._words)):
            return None
        request = ListRunsRequest(agent=named[1], agent_version=int(named[2]))
        return frozenset(terms_wanted(self._caller.tenant, "", request))

    def _in_conversation(self) -> list[ColumnElement[bool]]:
        filters = [runs.c.conversation_id == self._request.conversation_id, *self._passes()]
        if words := self._words:
            matches = self._has_words(runs.c.id) | runs.c.id.startswith(words, autoescape=True)
            for version in self._has_terms(runs.c.id, self._version_named() or frozenset()):
                matches |= version
            filters.append(matches)
        return [*filters, *self._has_terms(runs.c.id, self._terms)]

    def _stretches(self) -> list[_Stretch]:
        request, [end] = self._request, position_in(self._request, [runs.c.id]) or [_AFTER_ALL_IDS]
        if request.HasField("until"):
            end = min(end, first_id("run", seconds_of(request.until)))
        if not request.HasField("since"):
            return [_Stretch(self._terms, "", end)]
        hour = request.since.seconds // HOUR
        start, earlier = first_id("run", hour * HOUR), self._terms | {under_way_at(self._caller.tenant, hour)}
        return [_Stretch(self._terms, start, end), _Stretch(earlier, "", min(start, end))]

    async def _candidates(self) -> AsyncIterator[list[str]]:
        """The first runs of each way in which a run may match."""
        words = self._words
        for stretch in self._stretches():
            yield await (self._with_words(stretch) if words else self._walk(stretch))
            if version := self._version_named():
                yield await self._walk(replace(stretch, terms=stretch.terms | version))
            if _ID.fullmatch(words):
                first, last = (words, f"{words}g") if words.startswith("run_") else ("", _AFTER_ALL_IDS)
                yield await self._walk(replace(stretch, start=max(stretch.start, first), end=min(stretch.end, last)))

    def _list(self, stretch: _Stretch, term: int | None) -> tuple[Select[str], ColumnElement[str]]:
        """One index's ids within the stretch, newest first: a term's, or with none that of `runs`."""
        run_id: ColumnElement[str]
        if term is None:
            run_id, where = runs.c.id, self._listed()
        else:
            listed = run_terms.alias()
            run_id, where = listed.c.run_id, [listed.c.term == term]
        return select(run_id).where(*where, run_id >= stretch.start, run_id < stretch.end).order_by(
            run_id.desc()
        ), run_id

    def _id_at(self, stretch: _Stretch, term: int | None, depth: int) -> ColumnElement[str]:
        """Empty if the list is shorter."""
        query, _ = self._list(stretch, term)
        return func.coalesce(query.offset(depth).limit(1).scalar_subquery(), "")

    async def _sparsest(self, stretch: _Stretch) -> int | None:
        lists: list[int | None] = [*stretch.terms]
        # The states of an unfinished run share a term, and only `runs` tells them apart.
        if not lists or (self._request.state and not self._user):
            lists.append(None)
        if len(lists) == 1:
            return lists[0]
        [depths] = await self._database.fetch(select(*(self._id_at(stretch, term, SAMPLE) for term in lists)))
        return lists[depths.index(min(depths))]

    async def _first(self, query: Select[str], run_id: ColumnElement[str], terms: frozenset[int]) -> list[str]:
        """One more than a page of those that pass, which shows whether another page follows."""
        if run_id is runs.c.id:
            query = query.where(*self._passes())
        else:
            query = query.where(_has_row(runs, runs.c.id == run_id, *self._passes()))
        query = query.where(*self._has_terms(run_id, terms)).limit(page_size(self._request) + 1)
        return [row[0] for row in await self._database.fetch(query)]

    async def _walk(self, stretch: _Stretch) -> list[str]:
        term = await self._sparsest(stretch)
        return await self._first(*self._list(stretch, term), stretch.terms - {term})

    async def _with_words(self, stretch: _Stretch) -> list[str]:
        database, term, floor = self._database, await self._sparsest(stretch), ""
        if len(self._words) >= texts.TRIGRAM:
            [[floor]] = await database.fetch(select(self._id_at(stretch, term, RECENT)))
        query, run_id = self._list(replace(stretch, start=floor or stretch.start), term)
        ids = await self._first(query.where(self._has_words(run_id)), run_id, stretch.terms - {term})
        if floor and len(ids) <= page_size(self._request):
            query, run_id = texts.matching(database, self._words, floor)
            ids += await self._first(query.where(run_id >= stretch.start), run_id, stretch.terms)
        return ids
