"""Conversations as their owners see them."""

import re
from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import Connection, select

from runyard.kit.audit import audit
from runyard.kit.errors import FailedPrecondition, InvalidArgument, NotFound, Unavailable
from runyard.kit.identity import Caller
from runyard.kit.messages import add_usage, timestamp
from runyard.kit.payloads import unpack
from runyard.kit.rpc.peers import Peers
from runyard.kit.sql import Database, Record
from runyard.kit.sql.paging import DEFAULT_PAGE, MAX_PAGE, fetch_page
from runyard.memory.index import MemoryIndex, forget, owned_by
from runyard.memory.stored import conversation_key, delete_conversations, note_deletion, page_of_turns
from runyard.memory.tables import conversations, memories, turns
from runyard.v1 import memory_pb2 as pb
from runyard.v1.orchestrator_pb2 import ListRunsRequest

# A page of turns fits the 4 MiB that gRPC clients accept by default, unless one turn alone is large.
PAGE_BYTES = 2**20

_c = conversations.c
_SHOWN = _c["key", "id", "owner", "title", "message_count", "pruned_through", "created_at", "updated_at"]
_PAGE = page_of_turns(PAGE_BYTES).add_columns(*turns.c["record", "body", "writes"])


def _conversation(row: Record) -> pb.Conversation:
    return pb.Conversation(
        id=row.id,
        user=row.owner,
        title=row.title,
        message_count=row.message_count,
        create_time=timestamp(row.created_at),
        update_time=timestamp(row.updated_at),
    )


def _found(row: Record | None, conversation_id: str) -> Record:
    if row is None:
        raise NotFound("CONVERSATION_NOT_FOUND", f"no conversation {conversation_id!r}")
    return row


def _add_activity(total: pb.AgentActivity, activity: pb.AgentActivity) -> None:
    total.agent = activity.agent
    total.invocations += activity.invocations
    total.steps += activity.steps
    add_usage(total.usage, activity.usage)
    for tool, calls in activity.tool_calls.items():
        total.tool_calls[tool] += calls


class Conversations:
    _database: Database
    _index: MemoryIndex
    _peers: Peers

    async def _find(self, caller: Caller, conversation_id: str, user: str) -> Record:
        query = select(*_SHOWN).where(_c.key == conversation_key(caller, conversation_id, user))
        return _found(await self._database.fetch_one(query), conversation_id)

    async def ListConversations(
        self, request: pb.ListConversationsRequest, caller: Caller
    ) -> pb.ListConversationsResponse:
        query = select(*_SHOWN).where(_c.tenant == caller.tenant, _c.owner == caller.subject(request.user))
        rows, token = await fetch_page(self._database, query, [_c.updated_at, _c.key], request, descending=True)
        return pb.ListConversationsResponse(conversations=map(_conversation, rows), next_page_token=token)

    async def GetConversation(self, request: pb.GetConversationRequest, caller: Caller) -> pb.GetConversationResponse:
        if not re.fullmatch("[0-9]{0,15}", request.page_token):
            raise InvalidArgument("BAD_PAGE_TOKEN", "page_token is not one that this list gave")
        conversation = await self._find(caller, request.id, request.user)
        after = max(int(request.page_token or 0), conversation.pruned_through)
        limit = min(request.page_size or DEFAULT_PAGE, MAX_PAGE)
        rows = await self._database.fetch(_PAGE, {"key": conversation.key, "after": after, "limit": limit})
        stored = [data for row in rows for data in (row.body, row.writes or b"")]
        contents = await unpack(self._database, (caller.tenant, conversation.owner), pb.Turn, stored)
        page = [pb.Turn.FromString(row.record) for row in rows]
        for number, content in enumerate(contents):
            page[number // 2].MergeFrom(content)
        return pb.GetConversationResponse(
            conversation=_conversation(conversation),
            turns=page,
            next_page_token=str(rows[-1].through) if rows and rows[-1].through < conversation.message_count else "",
        )

    async def RenameConversation(self, request: pb.RenameConversationRequest, caller: Caller) -> pb.Conversation:
        this = _c.key == conversation_key(caller, request.id, request.user)

        def rename(connection: Connection) -> Record:
            renamed = connection.execute(
                conversations.update().where(this).values(title=request.title).returning(*_SHOWN)
            )
            row = _found(renamed.first(), request.id)
            audit(connection, caller, "conversation.rename", request.id, user=row.owner)
            return row

        return _conversation(await self._database.transact(rename))

    async def DeleteConversation(
        self, request: pb.DeleteConversationRequest, caller: Caller
    ) -> pb.DeleteConversationResponse:
        key, owner = conversation_key(caller, request.id, request.user), caller.subject(request.user)
        try:
            await self._find(caller, request.id, request.user)
        except NotFound:
            if not await self._has_unfinished_run(caller, request):
                raise

        def delete(connection: Connection) -> Sequence[str]:
            note_deletion(connection, key)
            delete_conversations(connection, _c.key == key)
            audit(connection, caller, "conversation.delete", request.id, user=owner)
            return forget(connection, owned_by(caller.tenant, owner), memories.c.conversation_id == request.id)

        await self._index.settle_briefly(await self._database.transact(delete))
        return pb.DeleteConversationResponse()

    async def _has_unfinished_run(self, caller: Caller, request: pb.DeleteConversationRequest) -> bool:
        """A conversation is stored only as its first run ends."""
        newest = ListRunsRequest(conversation_id=request.id, user=request.user, page_size=1)
        try:
            listed = await self._peers.call(caller, self._peers.orchestrator.ListRuns, newest)
        except (Unavailable, FailedPrecondition):
            return False
        return any(not run.HasField("end_time") for run in listed.runs)

    async def GetConversationAnalytics(
        self, request: pb.GetConversationAnalyticsRequest, caller: Caller
    ) -> pb.ConversationAnalytics:
        conversation = await self._find(caller, request.id, request.user)
        totals = pb.ConversationAnalytics(conversation_id=request.id, message_count=conversation.message_count)
        agents: defaultdict[str, pb.AgentActivity] = defaultdict(pb.AgentActivity)
        records = select(turns.c.through, turns.c.record).where(turns.c.conversation == conversation.key)
        records, after, nanoseconds = records.order_by(turns.c.through).limit(MAX_PAGE), 0, 0
        while rows := await self._database.fetch(records.where(turns.c.through > after)):
            after = rows[-1].through
            for turn in (pb.Turn.FromString(row.record) for row in rows):
                totals.run_count += 1
                nanoseconds += turn.duration.ToNanoseconds()
                add_usage(totals.usage, turn.usage)
                for activity in turn.activity:
                    _add_activity(agents[activity.agent], activity)
        totals.average_response_time.FromNanoseconds(nanoseconds // max(totals.run_count, 1))
        totals.activity.extend(agents.values())
        return totals

    async def EraseMemory(self, request: pb.EraseMemoryRequest, caller: Caller) -> pb.EraseMemoryResponse:
        """The index goes with the user's documents, which the caller erases next."""
        user = caller.subject(request.user)

        def erase(connection: Connection) -> None:
            delete_conversations(connection, _c.tenant == caller.tenant, _c.owner == user)
            connection.execute(memories.delete().where(owned_by(caller.tenant, user), memories.c.due_at.is_(None)))
            forget(connection, owned_by(caller.tenant, user))

        await self._database.transact(erase)
        return pb.EraseMemoryResponse()
