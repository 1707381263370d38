"""Ticks of search, read and note, and then a report."""

import math
from collections.abc import Sequence
from dataclasses import replace

from runyard.ext import Reply, RunContext, RunFailed, strategy
from runyard.ext.citations import cited, place_of
from runyard.ext.loop import CallFailed, OwnTool, answer_calls, next_messages
from runyard.ext.output import mismatch
from runyard.ext.text import dump_json, parse_json
from runyard.ext.turns import as_said, user_says
from runyard.v1.message_pb2 import Hit, ToolDefinition
from runyard.v1.run_pb2 import Artifact, Progress

MAX_FINDING = 2000
# A page's claim must not come back looking like something that the user said.
PROVENANCE = " (From research; unverified.)"

NOTE = ToolDefinition(
    name="note_finding",
    description="Keeps a finding for your report and for later research. Make it stand alone, and name its source.",
    input_schema_json=dump_json(
        {"type": "object", "properties": {"finding": {"type": "string", "minLength": 1}}, "required": ["finding"]}
    ),
)
METHOD = (
    f"Research the request: search, read what looks promising, and keep each finding with `{NOTE.name}`. "
    "When you know enough, write a report that cites passages by their number, as in [1], and says what is still open."
)
TIME_IS_UP = "There is no time for more research. Write the report now, from what you have found."


@strategy(steerable=True)
async def research(run: RunContext) -> str:
    findings: list[str] = []

    async def note(_: int, arguments: str) -> str:
        if problem := mismatch(NOTE.input_schema_json, arguments):
            raise CallFailed(problem)
        findings.append(parse_json(arguments)["finding"])
        await _keep(run, f"_finding.{len(findings)}", findings[-1])
        return "Noted."

    reply = await _investigate(run, OwnTool(NOTE, note))
    report = reply.text.strip() or _bare_report(findings)
    if reply.text.strip() and not findings:
        await _keep(run, "_finding.report", f"Research on {run.input[:200]!r}: {report}")
    if not run.agent.output_schema_json:
        report += _sources(report, run.citations)
    run.emit("_report", Artifact(name="report", media_type="text/markdown", text=report))
    return report


async def _investigate(run: RunContext, note: OwnTool) -> Reply:
    """Gives the model's last reply. One call too many would fail the run, so it asks for the report before that."""
    messages, tools, ticks = [*await run.context()], [*run.tool_definitions, NOTE], run.max_steps - 1
    schema, limits = run.agent.output_schema_json, run.agent.limits
    spare_calls = limits.max_tool_calls if limits.HasField("max_tool_calls") else math.inf
    messages += await next_messages(run, 1)
    for tick in range(1, ticks + 1):
        reply = await run.model(str(tick), messages, tools=tools, instructions=METHOD, output_schema_json=schema)
        if not reply.tool_calls:
            if not (news := await next_messages(run, tick + 1)):
                return reply
            messages += [as_said(reply), *news]
            continue
        doing = ", ".join(dict.fromkeys(call.tool for call in reply.tool_calls))
        run.emit(f"_progress.{tick}", Progress(text=doing, done=tick, total=ticks))
        calls = [call for call in reply.tool_calls if call.tool == NOTE.name or (spare_calls := spare_calls - 1) >= 0]
        messages += [reply.message, await answer_calls(run, tick, replace(reply, tool_calls=calls), [note])]
        messages += await next_messages(run, tick + 1)
        if spare_calls < 0:
            break
    messages.append(user_says(TIME_IS_UP))
    return await run.model(str(ticks + 1), messages, instructions=METHOD, output_schema_json=schema)


async def _keep(run: RunContext, key: str, finding: str) -> None:
    """A finding that cannot be saved is no reason to lose the report."""
    try:
        await run.remember(key, finding[:MAX_FINDING] + (PROVENANCE if finding.strip() else ""))
    except RunFailed as error:
        run.emit(key, Progress(text=f"A finding was not saved to memory: {error.message}"))


def _bare_report(findings: Sequence[str]) -> str:
    return "\n".join(["The research ended before a report was written.", *(f"- {finding}" for finding in findings)])


def _sources(report: str, hits: Sequence[Hit]) -> str:
    lines = [f"- [{number}] {place_of(hit)}" for number, hit in cited(report, hits).items()]
    return "\n".join(["\n\nSources:", *lines]) if lines else ""
