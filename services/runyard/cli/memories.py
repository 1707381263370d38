"""`runyard conversations` and `runyard memories`."""

from typing import Annotated

import typer

from runyard.cli.command import LimitOption, Session, UserOption, command, new_group
from runyard.cli.output import every, report, table
from runyard.cli.terminal import one_line
from runyard.v1 import memory_pb2 as pb
from runyard.v1.message_pb2 import SPEAKER_USER, Message

commands = new_group()
conversations = new_group("List, read, rename and delete conversations.", commands, "conversations")
memories = new_group("List, search, save and delete long-term memories.", commands, "memories")


@command(conversations, "list")
def list_conversations(session: Session, user: UserOption = "", limit: LimitOption = None) -> None:
    """List conversations."""
    found = every(session, session.client.memory.ListConversations, pb.ListConversationsRequest(user=user))
    table(session, found, "id message_count update_time title", limit)


@command(conversations)
def show(session: Session, conversation_id: str, user: UserOption = "") -> None:
    """Print a conversation."""
    request = pb.GetConversationRequest(id=conversation_id, user=user)
    turns = list(every(session, session.client.memory.GetConversation, request))
    report(session, turns, "\n".join(line for turn in turns for message in turn.messages for line in _lines(message)))


@command(conversations)
def rename(session: Session, conversation_id: str, title: str, user: UserOption = "") -> None:
    """Give a conversation a title."""
    request = pb.RenameConversationRequest(id=conversation_id, title=title, user=user)
    report(session, session.client.call(session.client.memory.RenameConversation, request), f"Renamed to {title}")


@command(conversations, "delete")
def delete_conversation(session: Session, conversation_id: str, user: UserOption = "") -> None:
    """Delete a conversation."""
    request = pb.DeleteConversationRequest(id=conversation_id, user=user)
    reply = session.client.call(session.client.memory.DeleteConversation, request)
    report(session, reply, f"Deleted {conversation_id}")


def _lines(message: Message) -> list[str]:
    lines = []
    for part in message.parts:
        match part.WhichOneof("kind"):
            case "text":
                lines.append(f"> {part.text}" if message.speaker == SPEAKER_USER else part.text)
            case "attachment":
                lines.append(f"> (attached {part.attachment.name})")
            case "tool_call":
                lines.append(f"→ {part.tool_call.tool} {one_line(part.tool_call.arguments_json)}")
            case "tool_result":
                lines.append(f"← {part.tool_result.tool}: {one_line(part.tool_result.result)}")
    return lines


@command(memories, "list")
def list_memories(session: Session, user: UserOption = "", limit: LimitOption = None) -> None:
    """List memories."""
    found = every(session, session.client.memory.ListMemories, pb.ListMemoriesRequest(user=user))
    table(session, found, "id kind create_time text", limit)


@command(memories)
def search(
    session: Session, query: str, user: UserOption = "", limit: Annotated[int, typer.Option(min=1, max=100)] = 5
) -> None:
    """Search memories by meaning."""
    request = pb.SearchMemoriesRequest(query=query, limit=limit, user=user)
    table(session, session.client.call(session.client.memory.SearchMemories, request).memories, "id kind text", limit)


@command(memories)
def save(session: Session, text: str, user: UserOption = "") -> None:
    """Save a fact for agents that use memory."""
    session.user = user
    memory = session.client.call(session.client.memory.SaveMemory, pb.SaveMemoryRequest(text=text))
    report(session, memory, f"Saved {memory.id}")


@command(memories, "delete")
def delete_memory(session: Session, memory_id: str, user: UserOption = "") -> None:
    """Delete a memory."""
    reply = session.client.call(session.client.memory.DeleteMemory, pb.DeleteMemoryRequest(id=memory_id, user=user))
    report(session, reply, f"Deleted {memory_id}")
