"""`plan` and `auto`. The model hands in a plan by calling a tool, whose result is what the plan's steps gave."""

from itertools import count

from runyard.ext import MemberFailed, RunContext, RunFailed, strategy
from runyard.ext.text import dump_json
from runyard.orchestrator.strategies.loop import CallFailed, OwnTool, converse
from runyard.orchestrator.strategies.output import unfenced
from runyard.orchestrator.strategies.plans import PLAN_TOOL, Step, read_plan
from runyard.orchestrator.strategies.team import Members, task_from
from runyard.orchestrator.strategies.turns import assistant_says, tools_say, user_says
from runyard.v1.message_pb2 import EFFECT_READ, Reference, ToolCall, ToolResult
from runyard.v1.run_pb2 import Plan

MAX_REPAIRS = MAX_REPLANS = 2

PLAN_FIRST = f"First call `{PLAN_TOOL.name}`, and answer once you have its results. A plan's steps can use these:"
MAY_PLAN = (
    f"For a request of several steps that you can lay out in advance, call `{PLAN_TOOL.name}`. "
    "For anything simpler, answer or call a tool directly."
)


@strategy
async def auto(run: RunContext) -> str:
    return await converse(run, [*Members(run).as_tools(), OwnTool(PLAN_TOOL, Planner(run).carry_out)], MAY_PLAN)


@strategy
async def plan(run: RunContext) -> str:
    planner, messages = Planner(run), [*await run.context()]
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
            messages += [reply.message, tools_say(results)]
        elif planner.succeeded or (planner.failures and '"steps"' not in reply.text):
            return reply.text
        else:
            # Some models write the plan out instead of calling the tool.
            result = await planner.answer(step, ToolCall(tool=PLAN_TOOL.name, arguments_json=unfenced(reply.text)))
            outcome = Reference(label="outcome", source=PLAN_TOOL.name, text=result.result)
            messages += [assistant_says(reply.text), user_says("That is the outcome. Go on.", [outcome])]


class Planner:
    """Checks plans and runs them in waves, within bounds on bad plans and on failed ones."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self.means = [*run.tool_definitions, *(tool.definition for tool in Members(run).as_tools())]
        self.succeeded = False
        self.failures = self._malformed = self._model_calls = self._last_turn = 0
        self._results: dict[str, str] = {}
        # What earlier plans did that may have changed something, which a new plan must not do again.
        self._done: dict[tuple[str, str], str] = {}

    async def answer(self, turn: int, call: ToolCall) -> ToolResult:
        try:
            if call.tool != PLAN_TOOL.name:
                raise self._malformed_plan(f"{call.tool!r} can be used only as a step of `{PLAN_TOOL.name}`")
            return ToolResult(call_id=call.id, tool=call.tool, result=await self.carry_out(turn, call.arguments_json))
        except CallFailed as failure:
            return ToolResult(call_id=call.id, tool=call.tool, result=str(failure), is_error=True)

    async def carry_out(self, turn: int, arguments: str) -> str:
        if turn == self._last_turn:
            raise CallFailed("Only one plan can run at a time, so this one was left out.")
        self._last_turn = turn
        # One call is kept for the answer.
        spare_calls = self._run.max_steps - turn - self._model_calls - 1
        try:
            waves = read_plan(arguments, [tool.name for tool in self.means], self._results.keys(), spare_calls)
        except ValueError as error:
            raise self._malformed_plan(str(error)) from None
        self._run.emit(f"_plan.{turn}", Plan(steps=[step.shown for wave in waves for step in wave]))
        report: dict[str, dict[str, str]] = {step.id: {"status": "not run"} for wave in waves for step in wave}
        earlier = dict(self._done)
        for wave in waves:
            outcomes = await self._run.gather(*(self._take(f"plan:{turn}:{step.id}", step, earlier) for step in wave))
            for step, outcome in zip(wave, outcomes, strict=True):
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

    async def _take(self, key: str, step: Step, earlier: dict[tuple[str, str], str]) -> ToolResult:
        run = self._run
        tool = next((tool for tool in self.means if tool.name == step.uses), None)
        if tool is None:
            self._model_calls += 1
            given = [Reference(label=name, source="an earlier step", text=self._results[name]) for name in step.after]
            request = user_says(f"Do only this step toward that, and give its result: {step.description}", given)
            return ToolResult(result=(await run.model(key, [*await run.context(), request], aside=True)).text)
        arguments = step.filled_arguments(self._results, tool.input_schema_json)
        if step.uses in run.members:
            arguments = task_from(run.members[step.uses], arguments) or step.as_task(self._results)
        if (step.uses, arguments) in earlier:
            return ToolResult(result=earlier[step.uses, arguments])
        if step.uses in run.members:
            try:
                result = ToolResult(result=await run.member(key, step.uses, arguments))
            except MemberFailed as failure:
                result = ToolResult(result=f"{failure.reason}: {failure.message}", is_error=True)
        else:
            call = ToolCall(id=key, tool=step.uses, arguments_json=arguments)
            [result] = await run.tools(key, [call], reason=step.description)
        if not result.is_error and tool.effect != EFFECT_READ:
            self._done[step.uses, arguments] = result.result
        return result

    def _malformed_plan(self, problem: str) -> Exception:
        self._malformed += 1
        if self._malformed > MAX_REPAIRS:
            return RunFailed("PLAN_INVALID", f"the model gave no usable plan in {self._malformed} tries: {problem}")
        return CallFailed(f"That is not a usable plan: {problem}. Call `{PLAN_TOOL.name}` with a corrected one.")

    def _failed_plan(self, name: str, report: dict[str, dict[str, str]]) -> Exception:
        self.succeeded = False
        self.failures += 1
        if self.failures > MAX_REPLANS:
            return RunFailed("PLAN_FAILED", f"{self.failures} plans failed, last at {name!r}: {report[name]['result']}")
        advice = "Plan what is left, using finished steps by their ids, or tell the user what failed."
        return CallFailed(f"Step {name!r} failed. {advice}\n{dump_json(report)}")
