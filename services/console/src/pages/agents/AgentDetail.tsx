import { Archive, ArchiveRestore, Copy, MessageSquare } from "lucide-react";
import type { ReactNode } from "react";
import type { Agent } from "@proto/agent_pb";
import { AgentService, type AgentEntry } from "@proto/agents_pb";
import { useAction, useRpc } from "@/api/queries";
import { useWritesAgents } from "@/api/session";
import { call } from "@/api/transport";
import { href, navigate, useParam } from "@/lib/route";
import { Button } from "@/ui/buttons";
import { Ask } from "@/ui/dialogs";
import { Code } from "@/ui/Exact";
import { Card, Facts, Page, Tabs } from "@/ui/layout";
import { Loaded, Notice, Problem, Warnings } from "@/ui/states";
import { Cases } from "../tests/Cases";
import { StartTest } from "../tests/StartTest";
import { TestList } from "../tests/Tests";
import { Calling } from "./Calling";
import { Drawing } from "./Drawing";
import { Editor } from "./Editor";
import { NameField, Standing, strategyOf } from "./parts";
import { RolloutCard } from "./Rollout";
import { useEdits } from "./useEdits";
import { Versions } from "./Versions";

const { archiveAgent, duplicateAgent, getAgent } = AgentService.method;

function Dependents({ name }: { name: string }) {
  const query = useRpc(archiveAgent, { name, validateOnly: true });
  return <Loaded query={query}>{({ warnings }) => <Warnings of={warnings} />}</Loaded>;
}

/** `version` is the one on screen, if that is an earlier one. */
function Actions({ entry, version }: { entry: AgentEntry; version: string }) {
  const { name, archived } = entry;
  const writes = useWritesAgents();
  const { edit, save } = useEdits(entry);
  const verb = archived ? "Restore" : "Archive";
  const drafted = !version && Boolean(edit ?? entry.draft);
  const shown = drafted ? `${name}@draft` : version ? `${name}@${version}` : name;
  const saving = edit && <p>Your unsaved edits are saved as the draft first.</p>;
  const chat = useAction(async () => {
    if (drafted) await save();
    location.hash = `${href("chat")}?${new URLSearchParams({ agent: shown })}`;
  });
  async function duplicate(newName: string) {
    await save();
    navigate("agents", (await call(duplicateAgent, { name: shown, newName })).name);
  }
  return (
    <>
      <Problem error={chat.error} />
      {!archived && (
        <Button icon={MessageSquare} busy={chat.isPending} onClick={() => chat.mutate()}>
          {!drafted ? "Chat" : edit ? "Save and try the draft" : "Try the draft"}
        </Button>
      )}
      {writes && !archived && <StartTest entry={entry} shown={shown} />}
      {writes && (
        <Ask
          icon={Copy}
          label="Duplicate"
          title={`Duplicate ${name}`}
          verb="Create draft"
          act={(field) => duplicate(field("name"))}
        >
          <p>This copies {drafted ? "the draft" : version ? `version ${version}` : "the published agent"}.</p>
          {saving}
          <NameField defaultValue={`${name}-copy`} />
        </Ask>
      )}
      {writes && !entry.builtin && entry.published && (
        <Ask
          icon={archived ? ArchiveRestore : Archive}
          label={verb}
          title={`${verb} ${name}`}
          verb={verb}
          act={() => save().then(() => call(archiveAgent, { name, restore: archived }))}
        >
          <p>An archived agent takes no new runs. Its versions are kept.</p>
          {saving}
          {!archived && <Dependents name={name} />}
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
  const { name } = entry;
  const writes = useWritesAgents();
  const editable = writes && !entry.builtin && !entry.archived;
  const [param, setTab] = useParam("tab", "definition");
  const agent = entry.draft ?? entry.published;
  if (!agent) return null;
  const views: Record<string, ReactNode> = {
    definition: editable ? <Editor entry={entry} stored={agent} /> : <Overview agent={agent} />,
    versions: !entry.builtin && <Versions entry={entry} editable={editable} />,
    cases: writes && <Cases agent={name} />,
    tests: writes && <TestList agent={name} />,
    call: entry.published && !entry.archived && <Calling name={name} />,
  };
  const tabs = Object.keys(views).filter((view) => views[view]);
  const tab = tabs.includes(param) ? param : "definition";
  return (
    <>
      <Tabs label="Agent" tabs={tabs} value={tab} onChange={setTab} />
      {(tab === "definition" || tab === "versions") && <RolloutCard entry={entry} />}
      {views[tab]}
    </>
  );
}

function OneVersion({ agent }: { agent: Agent }) {
  return (
    <>
      <Notice>
        This is version {agent.version}. <a href={href("agents", agent.name)}>Open the newest</a>
      </Notice>
      <Overview agent={agent} />
    </>
  );
}

export function AgentDetail({ name }: { name: string }) {
  const [version] = useParam("version");
  const query = useRpc(getAgent, { name: version ? `${name}@${version}` : name });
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
      actions={entry && <Actions entry={entry} version={version} />}
    >
      <Loaded query={query}>
        {(loaded) => (version && loaded.published ? <OneVersion agent={loaded.published} /> : <Body entry={loaded} />)}
      </Loaded>
    </Page>
  );
}
