"""The strategies that take only a few lines."""

from runyard.ext import Agent, Problems, RunContext, strategy
from runyard.ext.loop import converse
from runyard.ext.members import Members, members_of
from runyard.ext.turns import joined

DELEGATE = (
    "You lead a team. Hand work to its members by calling their tools, several at once where you can. "
    "When the work is done, give the answer. If a member failed and nothing made up for it, say so."
)


def _needs_members(agent: Agent) -> Problems:
    if not agent.members:
        yield "members", f"a {agent.strategy} team needs at least one member"


@strategy
async def single(run: RunContext) -> str:
    return (await run.model("1", await run.context(), output_schema_json=run.agent.output_schema_json)).text


@strategy(steerable=True)
async def tool_loop(run: RunContext) -> str:
    return await converse(run, Members(run).as_tools())


@strategy(problems=_needs_members, steerable=True)
async def hierarchical(run: RunContext) -> str:
    return await converse(run, Members(run).as_tools(), DELEGATE)


@strategy(problems=_needs_members)
async def sequential(run: RunContext) -> str:
    team, text = Members(run), run.input
    for name in members_of(run) * (run.agent.max_rounds or 1):
        text = await team.call(name, text)
    return text


@strategy(problems=_needs_members)
async def parallel(run: RunContext) -> str:
    team, names = Members(run), members_of(run)
    outputs = await run.gather(*(team.call(name, run.input) for name in names))
    answers = joined(list(zip(names, outputs, strict=True)))
    if not run.agent.coordinator:
        return answers
    task = f"Merge your team's answers into one answer to the request.\n\n# Request\n\n{run.input}\n\n# Answers"
    return await team.call(run.agent.coordinator.partition("@")[0], f"{task}\n\n{answers}")
