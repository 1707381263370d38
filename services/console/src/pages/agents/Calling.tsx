// How to call an agent by each protocol that the gateway serves.
import { CopyButton } from "@/ui/buttons";
import { Code } from "@/ui/Exact";
import { Card, Facts } from "@/ui/layout";

const protocols = (url: string, agent: string) => [
  {
    title: "OpenAI’s API",
    facts: { "Base URL": `${url}/v1`, Model: agent },
    code: `import os
from openai import OpenAI

client = OpenAI(base_url="${url}/v1", api_key=os.environ["RUNYARD_API_KEY"])
chat = client.chat.completions.create(model="${agent}", messages=[{"role": "user", "content": "Hello"}])
print(chat.choices[0].message.content)
print(client.responses.create(model="${agent}", input="Hello").output_text)`,
  },
  {
    title: "MCP",
    facts: { URL: `${url}/mcp`, Tool: agent },
    code: `import asyncio, os
import httpx2, mcp
from mcp.client.streamable_http import streamable_http_client


async def main():
    headers = {"Authorization": f"Bearer {os.environ['RUNYARD_API_KEY']}"}
    async with httpx2.AsyncClient(headers=headers, timeout=60) as http:
        async with mcp.Client(streamable_http_client("${url}/mcp", http_client=http)) as client:
            result = await client.call_tool("${agent}", {"input": "Hello"})
            print(result.content[0].text)


asyncio.run(main())`,
  },
  {
    title: "A2A",
    facts: { Card: `${url}/a2a/${agent}/.well-known/agent-card.json` },
    code: `import asyncio, os, uuid
import httpx
from a2a.client import ClientConfig, create_client
from a2a.types import Message, Part, Role, SendMessageRequest


async def main():
    headers = {"Authorization": f"Bearer {os.environ['RUNYARD_API_KEY']}"}
    async with httpx.AsyncClient(headers=headers, timeout=None) as http:
        config = ClientConfig(httpx_client=http, streaming=False)
        client = await create_client("${url}/a2a/${agent}", config)
        message = Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=[Part(text="Hello")])
        async for reply in client.send_message(SendMessageRequest(message=message)):
            print(reply.task.artifacts[0].parts[0].text)


asyncio.run(main())`,
  },
  {
    title: "AG-UI",
    facts: { URL: `${url}/agui/${agent}` },
    code: `import { HttpAgent } from "@ag-ui/client";

const headers = { Authorization: \`Bearer \${process.env.RUNYARD_API_KEY}\` };
const agent = new HttpAgent({ url: "${url}/agui/${agent}", headers });
agent.addMessage({ id: crypto.randomUUID(), role: "user", content: "Hello" });
await agent.runAgent();
console.log(agent.messages.at(-1).content);`,
  },
];

export function Calling({ name }: { name: string }) {
  return (
    <>
      <p className="muted">
        A client needs the address and the header <code>Authorization: Bearer KEY</code>. These programs read the key
        from <code>RUNYARD_API_KEY</code>.
      </p>
      {protocols(new URL(".", location.href).href.slice(0, -1), name).map(({ title, facts, code }) => (
        <Card key={title} title={title} actions={<CopyButton text={code} label={`Copy the program for ${title}`} />}>
          <Facts of={Object.fromEntries(Object.entries(facts).map(([label, text]) => [label, <code>{text}</code>]))} />
          <Code text={code} whole />
        </Card>
      ))}
    </>
  );
}
