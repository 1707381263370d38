"""Release 0.1.0's client runs the snippets of its own manual against this release."""

import asyncio
import os
import re
import subprocess
import sys

from tests.stored.conftest import RELEASE
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.provider import call, steps_taken
from tests.support.runs import apply
from tests.support.servers import ROOT

CALLS = {
    "6 * 7": call("calculator", expression="6 * 7"),
    "File a task": call("task_create", title="Oil the chain"),
    "Nap": call("sleep", seconds=0.1),
}
# A run that sleeps logs kinds of event that the old client has never heard of.
AND_THEN = """
import runyard.client, runyard.v1.run_pb2
print(runyard.client.__file__, runyard.v1.run_pb2.__file__)
print("".join(event.text_delta.text for event in Client().stream("Nap.", agent="sleeper")))
print("Waited:", Client().run("Nap.", agent="sleeper").output)
"""


def model(body):
    last = body["messages"][-1]["content"]
    if steps_taken(body):
        return f"The tool said {last}"
    return next((turn for words, turn in CALLS.items() if words in last), "Once upon a time.")


async def test_the_released_client_and_its_snippets(released, start_mesh, provider):
    page = subprocess.check_output(["git", "show", f"{RELEASE}:docs/python.md"], cwd=ROOT, text=True)
    script = "\n".join([*re.findall(r"```python\n(.*?)```", page, re.DOTALL), AND_THEN])
    provider.script = model
    async with ScriptedEmbeddings() as embeddings:
        mesh = await start_mesh(**embeddings.settings(**provider.settings))
        await apply(mesh, name="sleeper", tools=["sleep"])
        env = os.environ | released | {"RUNYARD_SERVER": mesh.process.grpc_address, "RUNYARD_API_KEY": mesh.key}
        said = await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", script], env=env, text=True)
    for words in ("The tool said 42", "Once upon a time.", "task_create {", "otters.md Otters", "in sums", "NOT_FOUND"):
        assert words in said
    assert "\nThe tool said The sleep is over" in said and "Waited: The tool said The sleep is over" in said
    assert [folder in said for folder in released["PYTHONPATH"].split(os.pathsep)] == [True, True]
