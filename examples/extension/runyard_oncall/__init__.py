"""Help for whoever is on call: a rota, runbooks, an agent that checks its own answers, and a weekly handover."""

from collections.abc import AsyncIterator
from datetime import UTC, date, datetime
from importlib.resources import files

from runyard.ext import (
    Agent,
    Extension,
    RunContext,
    Schedule,
    Source,
    SourceDocument,
    Trigger,
    strategy,
    tool,
)
from runyard.v1.message_pb2 import SPEAKER_TOOL, SPEAKER_USER, Message, Part
from runyard_oncall.command import COMMAND

ROTA = ["platform", "payments", "search"]


@tool(effect="read")
def on_call(day: date | None = None) -> str:
    """Names the team that is on call.

    Args:
        day: The default is today.
    """
    weeks = ((day or datetime.now(UTC).date()).toordinal() - 1) // 7
    return ROTA[weeks % len(ROTA)]


@strategy
async def second_look(run: RunContext) -> str:
    """Drafts an answer, with one round of tool calls, and then checks it."""
    messages = await run.context()
    draft = await run.model("draft", messages, tools=run.tool_definitions, aside=True)
    messages.append(draft.message)
    if draft.tool_calls:
        results = await run.tools("draft", draft.tool_calls, reason=draft.text)
        messages.append(Message(speaker=SPEAKER_TOOL, parts=[Part(tool_result=result) for result in results]))
    messages.append(Message(speaker=SPEAKER_USER, parts=[Part(text="Check that, and give your final answer.")]))
    return (await run.model("answer", messages)).text


async def runbooks(tenant: str) -> AsyncIterator[SourceDocument]:
    for file in (files(__name__) / "runbooks").iterdir():
        yield SourceDocument(file.name, file.read_bytes())


extension = Extension(
    "oncall",
    tools=[on_call],
    strategies=[second_look],
    providers=[COMMAND],
    sources=[Source("runbooks", runbooks)],
    agents=[
        Agent(
            name="oncall",
            description="Answers questions from whoever is on call.",
            instructions="Be brief. Follow the runbooks where they apply.",
            strategy="second_look",
            tools=["on_call", "document_search"],
        )
    ],
    triggers=[
        Trigger(
            name="handover",
            agent="oncall",
            user="oncall",
            input="Write a handover note that names this week's team.",
            schedule=Schedule(cron="0 9 * * MON", timezone="Europe/Oslo"),
        )
    ],
)
