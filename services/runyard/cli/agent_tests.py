"""Runs one of an agent's examples and judges the run."""

import grpc

from runyard.client import Client, RunyardError
from runyard.ext.schemas import describe, schema_problems
from runyard.ext.text import parse_json
from runyard.v1.agent_pb2 import Example
from runyard.v1.orchestrator_pb2 import ExportRunRequest
from runyard.v1.run_pb2 import RUN_STATE_FAILED, RUN_STATE_SUCCEEDED, RunOptions


def try_example(client: Client, agent: str, example: Example) -> tuple[str, list[str]]:
    """The run's id, and each way in which it missed."""
    try:
        run = client.start(example.input, agent=agent, options=RunOptions(hold_writes=True))
    except RunyardError as error:
        if error.code != grpc.StatusCode.INVALID_ARGUMENT:
            raise
        return "", [f"the run was refused: {error.message}"]
    try:
        run = client.wait(run.id)
    finally:
        if not run.HasField("end_time"):
            client.cancel(run.id)
    if run.state == RUN_STATE_FAILED:
        return run.id, [f"the run failed: {run.error.message}"]
    if run.state != RUN_STATE_SUCCEEDED:
        return run.id, ["the run was cancelled, or stopped to wait for an answer"]
    events = client.call(client.orchestrator.ExportRun, ExportRunRequest(id=run.id)).events
    # A call that was refused or failed is not what an example means by a call. One that was held back is.
    results = [event.tool_finished for event in events]
    called = {result.tool for result in results if result.diverged or not result.is_error}
    return run.id, [
        *(f"the output lacks {text!r}: {run.output[:300]!r}" for text in example.contains if text not in run.output),
        *(f"{tool} was not called with success" for tool in example.tools_called if tool not in called),
        *_schema_misses(example.output_schema_json, run.output),
    ]


def _schema_misses(schema_json: str, output: str) -> list[str]:
    try:
        problems = describe(schema_problems(schema_json, parse_json(output))) if schema_json else ""
    except ValueError as error:
        problems = str(error)
    return [f"the output does not fit the schema: {problems}"] if problems else []
