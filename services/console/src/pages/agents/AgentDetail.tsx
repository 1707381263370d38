import { Archive, ArchiveRestore, Copy, MessageSquare } from "lucide-react";
import type { Agent } from "@proto/agent_pb";
import { AgentService, type AgentEntry } from "@proto/agents_pb";
import { useRpc } from "@/api/queries";
import { useIsAdmin } from "@/api/session";
import { call } from "@/api/transport";
import { href, navigate, useParam } from "@/lib/route";
import { Ask } from "@/ui/dialogs";
import { Code } from "@/ui/Exact";
import { Card, Facts, Page, Tabs } from "@/ui/layout";
import { Loaded } from "@/ui/states";
import { Drawing } from "./Drawing";
import { Editor } from "./Editor";
import { NameField, Standing, strategyOf } from "./parts";
import { Versions } from "./Versions";

const { archiveAgent, duplicateAgent, getAgent } = AgentService.method;

function Actions({ entry }: { entry: AgentEntry }) {
  const { name, archived } = entry;
  const admin = useIsAdmin();
  const verb = archived ? "Restore" : "Archive";
  const duplicate = async (newName: string) => navigate("agents", (await call(duplicateAgent, { name, newName })).name);
  return (
    <>
      {!archived && (
        <a
          className="button"
          href={`${href("chat")}?${new URLSearchParams({ agent: entry.draft ? `${name}@draft` : name })}`}
        >
          <MessageSquare /> {entry.draft ? "Try the draft" : "Chat"}
        </a>
      )}
      {admin && (
        <Ask
          icon={Copy}
          label="Duplicate"
          title={`Duplicate ${name}`}
          verb="Create draft"
          act={(field) => duplicate(field("name"))}
        >
          <NameField defaultValue={`${name}-copy`} />
        </Ask>
      )}
      {admin && !entry.builtin && entry.published && (
        <Ask
          icon={archived ? ArchiveRestore : Archive}
          label={verb}
          title={`${verb} ${name}`}
          verb={verb}
          act={() => call(archiveAgent, { name, restore: archived })}
        >
          <p>An archived agent takes no new runs. Its versions are kept.</p>
        </Ask>
      )}
    </>
  );
}

function Overview({ agent }: { agent: Agent }) {
  const texts = {
    Instructions: agent.instructions,
    "Input schema": agent.inputSchemaJson,
    "Output schema": agent.outputSchemaJson,
  };
  return (
    <>
      <Card title="Definition">
        <p className="prose">{agent.description}</p>
        <Facts
          of={{
            Strategy: strategyOf(agent),
            Models: agent.model.join(", ") || "default",
            Tools: agent.tools.join(", "),
            Collections: agent.context?.collections.join(", "),
            Access: agent.access || "member",
          }}
        />
      </Card>
      <Drawing agent={agent} />
      {Object.entries(texts).map(
        ([title, text]) =>
          text && (
            <Card key={title} title={title}>
              <Code text={text} whole />
            </Card>
          ),
      )}
    </>
  );
}

function Body({ entry }: { entry: AgentEntry }) {
  const editable = useIsAdmin() && !entry.builtin && !entry.archived;
  const [tab, setTab] = useParam("tab", "definition");
  const agent = entry.draft ?? entry.published;
  if (!agent) return null;
  return (
    <>
      {!entry.builtin && <Tabs label="Agent" tabs={["definition", "versions"]} value={tab} onChange={setTab} />}
      {tab === "versions" ? (
        <Versions entry={entry} editable={editable} />
      ) : editable ? (
        <Editor entry={entry} stored={agent} />
      ) : (
        <Overview agent={agent} />
      )}
    </>
  );
}

export function AgentDetail({ name }: { name: string }) {
  const query = useRpc(getAgent, { name });
  const entry = query.data;
  return (
    <Page
      title={name}
      parent="agents"
      about={
        entry && (
          <div className="row">
            <Standing entry={entry} />
          </div>
        )
      }
      actions={entry && <Actions entry={entry} />}
    >
      <Loaded query={query}>{(loaded) => <Body entry={loaded} />}</Loaded>
    </Page>
  );
}
