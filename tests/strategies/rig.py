"""One mesh for many tests, with a scripted model and a write tool."""

from contextlib import asynccontextmanager

from runyard.v1 import agents_pb2, orchestrator_pb2, run_pb2
from tests.support.embeddings import ScriptedEmbeddings
from tests.support.endpoint import ToolEndpoint
from tests.support.mesh import running_mesh
from tests.support.provider import ScriptedProvider


class Rig:
    def __init__(self, mesh, provider, endpoint):
        self.mesh, self.provider, self.endpoint = mesh, provider, endpoint

    def reset(self):
        for server in (self.provider, self.endpoint):
            server.script = []
            server.received.clear()
        return self

    async def play(self, agents, script, input="hi", decision=run_pb2.DECISION_APPROVE, **request):
        """Applies the agents and runs the last, deciding every approval. The events stay in `events`."""
        await self.mesh.agents.Apply(agents_pb2.ApplyRequest(agents=agents))
        self.provider.script = script
        return await self.follow(agents[-1].name, input, decision, **request)

    async def follow(self, agent, input="hi", decision=run_pb2.DECISION_APPROVE, **request):
        self.events = []
        async for event in self.mesh.orchestrator.StreamRun(
            run_pb2.CreateRunRequest(agent=agent, input=input, **request)
        ):
            self.events.append(event)
            if approval := event.approval_requested.approval.id:
                decide = orchestrator_pb2.DecideApprovalRequest(id=approval, decision=decision, note="a note")
                await self.mesh.orchestrator.DecideApproval(decide)
        return self.events[-1].run_finished.run

    def seen(self, kind):
        return [getattr(event, kind) for event in self.events if event.HasField(kind)]

    def steps(self, kind):
        return [event.step for event in self.events if event.HasField(kind)]


@asynccontextmanager
async def running_rig(folder, **settings):
    async with ScriptedProvider() as provider, ToolEndpoint() as endpoint, ScriptedEmbeddings() as embeddings:
        settings |= embeddings.settings(**provider.settings, tools={"http": [endpoint.tool("refund", tenants=["*"])]})
        async with running_mesh(data_dir=folder, **settings) as mesh:
            yield Rig(mesh, provider, endpoint)
