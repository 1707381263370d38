"""`plan` and `auto`. The model hands in a plan by calling a tool, whose result is what the plan's steps gave."""

from itertools import count

from runyard.ext import MemberFailed, RunContext, RunFailed, strategy
from runyard.ext.loop import NEW_MESSAGE, READ_RESULT, CallFailed, OwnTool, check_can_hear, converse, next_messages
from runyard.ext.members import Members, task_from
from runyard.ext.output import json_in
from runyard.ext.text import dump_json
from runyard.ext.turns import as_said, assistant_says, tools_say, user_says
from runyard.ext.writes import canonical, with_writes
from runyard.orchestrator.strategies.plans import PLAN_TOOL, Step, read_plan
from runyard.v1.message_pb2 import EFFECT_READ, Reference, ToolCall, ToolDefinition, ToolResult
from runyard.v1.run_pb2 import Plan

MAX_REPAIRS = MAX_REPLANS = 2

PLAN_FIRST = f"First call `{PLAN_TOOL.name}`, and answer once you have its results. A plan's steps can use these:"
MAY_PLAN = (
    f"For a request of several steps that you can lay out in advance, call `{PLAN_TOOL.name}`. "
    "For anything simpler, answer or call a tool directly."
)


@strategy(steerable=True)
async def auto(run: RunContext) -> str:
    return await converse(run, [*Members(run).as_tools(), OwnTool(PLAN_TOOL, Planner(run).carry_out)], MAY_PLAN)


@strategy(steerable=True)
async def plan(run: RunContext) -> str:
    planner, messages = Planner(run), [*await run.context(), *await next_messages(run, 1)]
    means = [f"- {tool.name}: {tool.description} Arguments: {tool.input_schema_json}" for tool in planner.means]
    instructions = "\n".join([PLAN_FIRST, *means])
    steps = count(1)
    while True:
        step, aside = next(steps), not planner.succeeded
        schema = "" if aside else run.agent.output_schema_json
        reply = await run.model(
            str(step), messages, tools=[PLAN_TOOL], instructions=instructions, output_schema_json=schema, aside=aside
        )
        if reply.tool_calls:
            results = [await planner.answer(step, call) for call in reply.tool_calls]
            messages += [reply.message, tools_say(results), *await next_messages(run, step + 1)]
        elif planner.succeeded or (planner.may_give_up and '"steps"' not in reply.text):
            if not (news := await next_messages(run, step + 1)):
                return reply.text
            messages += [as_said(reply), *news]
        else:
            # Some models write the plan out instead of calling the tool.
            result = await planner.answer(
                step, ToolCall(tool=PLAN_TOOL.name, arguments_json=json_in(reply.text, PLAN_TOOL.input_schema_json))
            )
            outcome = Reference(label="outcome", source=PLAN_TOOL.name, text=result.result)
            messages += [assistant_says(reply.text), user_says("That is the outcome. Go on.", [outcome])]
            messages += await next_messages(run, step + 1)


class Planner:
    """Checks plans and runs them in waves, within bounds on bad plans and on failed ones."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self.means = [*run.tool_definitions, *(tool.definition for tool in Members(run).as_tools())]
        self.succeeded = self.may_give_up = False
        self._failures = self._malformed = self._model_calls = self._last_turn = 0
        self._results: dict[str, str] = {}
        # What plans have done that may have changed something. Neither they nor a plan that mends them does it again.
        self._done: dict[tuple[str, str], ToolResult] = {}

    async def answer(self, turn: int, call: ToolCall) -> ToolResult:
        try:
            if call.tool == READ_RESULT:
                return (await self._run.tools(f"{turn}:{call.id}", [call]))[0]
            if call.tool != PLAN_TOOL.name:
                raise self._malformed_plan(f"{call.tool!r} can be used only as a step of `{PLAN_TOOL.name}`")
            return ToolResult(call_id=call.id, tool=call.tool, result=await self.carry_out(turn, call.arguments_json))
        except CallFailed as failure:
            return ToolResult(call_id=call.id, tool=call.tool, result=str(failure), is_error=True)

    async def carry_out(self, turn: int, arguments: str) -> str:
        if turn == self._last_turn:
            raise CallFailed("Only one plan can run at a time, so this one was left out.")
        self._last_turn = turn
        if self.succeeded:
            # A model that has seen a plan succeed, and asks for the same again, means it.
            self._done.clear()
        check_can_hear(self._run)
        # One call is kept for the answer.
        spare_calls = self._run.max_steps - turn - self._model_calls - 1
        try:
            waves = read_plan(arguments, [tool.name for tool in self.means], self._results.keys(), spare_calls)
        except ValueError as error:
            raise self._malformed_plan(str(error)) from None
        self._run.emit(f"_plan.{turn}", Plan(steps=[step.shown for wave in waves for step in wave]))
        report: dict[str, dict[str, str]] = {step.id: {"status": "not run"} for wave in waves for step in wave}
        for wave in waves:
            for step, outcome in zip(wave, await self._take_wave(turn, wave), strict=True):
                report[step.id] = {
                    "status": "failed" if outcome.is_error else "done",
                    "result": outcome.numbered or outcome.result,
                }
                if not outcome.is_error:
                    self._results[step.id] = outcome.result
            if failed := [step.id for step in wave if report[step.id]["status"] == "failed"]:
                raise self._failed_plan(failed[0], report)
        self.succeeded = True
        return dump_json(report)

    async def _take_wave(self, turn: int, wave: list[Step]) -> list[ToolResult]:
        """Of steps that would make the same change, only the first is taken, and the others get its result."""
        deeds = [self._deed(step) for step in wave]
        firsts: dict[tuple[str, str], Step] = {}
        for deed, step in zip(deeds, wave, strict=True):
            if deed not in self._done:
                firsts.setdefault(deed, step)
        taken = await self._run.gather(*(self._take(f"plan:{turn}:{step.id}", step) for step in firsts.values()))
        outcomes = dict(zip(firsts, taken, strict=True))
        results = [outcomes.get(deed) or self._done[deed] for deed in deeds]
        self._done |= {deed: result for deed, result in outcomes.items() if deed[0] and not result.is_error}
        return results

    def _deed(self, step: Step) -> tuple[str, str]:
        """The same for steps that would make the same change. A step that changes nothing is like no other."""
        tool = self._tool_of(step)
        if tool is None or tool.effect == EFFECT_READ:
            return "", step.id
        return tool.name, canonical(self._arguments(step, tool))

    def _tool_of(self, step: Step) -> ToolDefinition | None:
        return next((tool for tool in self.means if tool.name == step.uses), None)

    def _arguments(self, step: Step, tool: ToolDefinition) -> str:
        arguments = step.filled_arguments(self._results, tool.input_schema_json)
        if member := self._run.members.get(step.uses):
            return task_from(member, arguments) or step.as_task(self._results)
        return arguments

    async def _take(self, key: str, step: Step) -> ToolResult:
        run = self._run
        if (tool := self._tool_of(step)) is None:
            self._model_calls += 1
            given = [Reference(label=name, source="an earlier step", text=self._results[name]) for name in step.after]
            request = user_says(f"Do only this step toward that, and give its result: {step.description}", given)
            return ToolResult(result=(await run.model(key, [*await run.context(), request], aside=True)).text)
        if step.uses not in run.members:
            call = ToolCall(id=key, tool=step.uses, arguments_json=self._arguments(step, tool))
            return (await run.tools(key, [call], reason=step.description, for_model=True))[0]
        try:
            output = await run.member(key, step.uses, self._arguments(step, tool))
        except MemberFailed as failure:
            return ToolResult(result=f"{failure.reason}: {failure.message}", is_error=True)
        return ToolResult(result=output, numbered=with_writes(output, run.writes(key)))

    def _malformed_plan(self, problem: str) -> Exception:
        self._malformed += 1
        if self._malformed > MAX_REPAIRS:
            return RunFailed("PLAN_INVALID", f"the model gave no usable plan in {self._malformed} tries: {problem}")
        return CallFailed(f"That is not a usable plan: {problem}. Call `{PLAN_TOOL.name}` with a corrected one.")

    def _failed_plan(self, name: str, report: dict[str, dict[str, str]]) -> Exception:
        self.succeeded, self.may_give_up = False, True
        if NEW_MESSAGE in report[name]["result"]:
            return CallFailed(f"The plan was stopped, because {NEW_MESSAGE}.\n{dump_json(report)}")
        self._failures += 1
        if self._failures > MAX_REPLANS:
            return RunFailed(
                "PLAN_FAILED", f"{self._failures} plans failed, last at {name!r}: {report[name]['result']}"
            )
        advice = "Plan what is left, using finished steps by their ids, or tell the user what failed."
        return CallFailed(f"Step {name!r} failed. {advice}\n{dump_json(report)}")
