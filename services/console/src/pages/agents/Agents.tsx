import { Bot, Plus } from "lucide-react";
import { AgentService } from "@proto/agents_pb";
import { reasonOf } from "@/api/errors";
import { usePages } from "@/api/queries";
import { useWritesAgents } from "@/api/session";
import { call } from "@/api/transport";
import { plural } from "@/lib/format";
import { href, navigate, useParam, useRoute } from "@/lib/route";
import { Ask } from "@/ui/dialogs";
import { Checkbox, SearchBox } from "@/ui/fields";
import { Page } from "@/ui/layout";
import { Empty, Loaded } from "@/ui/states";
import { AgentDetail } from "./AgentDetail";
import { NameField, Standing, strategyOf } from "./parts";

async function createAgent(field: (name: string) => string) {
  const name = field("name");
  await call(AgentService.method.saveDraft, { agent: { name } }).catch((error: unknown) => {
    throw reasonOf(error) === "STALE_ETAG"
      ? new Error("There is already an agent of that name. It may be archived.")
      : error;
  });
  navigate("agents", name);
}

function AgentList() {
  const writes = useWritesAgents();
  const [query, setQuery] = useParam("query");
  const [archived, setArchived] = useParam("archived");
  const agents = usePages(
    AgentService.method.listAgents,
    { query, showArchived: Boolean(archived) },
    (page) => page.agents,
  );
  return (
    <Page
      title="Agents"
      about="Drafted, validated and published in versions, like any other software."
      actions={
        writes && (
          <Ask primary icon={Plus} label="New agent" title="New agent" verb="Create draft" act={createAgent}>
            <NameField />
          </Ask>
        )
      }
    >
      <div className="filters">
        <SearchBox label="Search agents" value={query} onChange={setQuery} />
        {writes && (
          <Checkbox label="Show archived" checked={Boolean(archived)} onChange={(on) => setArchived(on ? "1" : "")} />
        )}
      </div>
      <Loaded query={agents} empty={<Empty icon={Bot} title="No agent matches" />}>
        {(entries) => (
          <div className="tiles">
            {entries.map((entry) => {
              const agent = entry.published ?? entry.draft;
              return (
                <a key={entry.name} className="card stack" href={href("agents", entry.name)}>
                  <div className="row">
                    <h2 className="grow clip">{entry.name}</h2>
                    <Standing entry={entry} />
                  </div>
                  <p className="muted clamp">{agent?.description || "No description."}</p>
                  {agent && (
                    <p className="small muted last">
                      <code>{strategyOf(agent)}</code>{" "}
                      {agent.members.length > 0 && plural(agent.members.length, "member")}{" "}
                      {agent.tools.length > 0 && plural(agent.tools.length, "tool")}
                    </p>
                  )}
                </a>
              );
            })}
          </div>
        )}
      </Loaded>
    </Page>
  );
}

export function Agents() {
  const name = useRoute().path[1];
  return name ? <AgentDetail key={name} name={name} /> : <AgentList />;
}
