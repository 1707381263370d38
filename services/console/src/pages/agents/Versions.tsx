import { Equal, History, Undo2 } from "lucide-react";
import { useState } from "react";
import type { Agent } from "@proto/agent_pb";
import { AgentService, type AgentEntry, type AgentVersion } from "@proto/agents_pb";
import { usePages, useRpc } from "@/api/queries";
import { call } from "@/api/transport";
import { href } from "@/lib/route";
import { Ask } from "@/ui/dialogs";
import { Diff } from "@/ui/Diff";
import { Select, TextArea } from "@/ui/fields";
import { Card, When } from "@/ui/layout";
import { Empty, Loaded, Notice, Warnings } from "@/ui/states";
import { Table } from "@/ui/Table";
import { useEdits } from "./useEdits";

const { diffAgents, listAgentVersions, rollBackAgent, validateAgent } = AgentService.method;

/** `choices` are newest first. */
function Changes({ choices }: { choices: string[] }) {
  const [before, setBefore] = useState(choices[1]!);
  const [after, setAfter] = useState(choices[0]!);
  const diff = useRpc(diffAgents, { before, after });
  return (
    <Card
      title="Changes"
      actions={
        <div className="filters">
          <Select label="From" options={choices} value={before} onChange={setBefore} />
          to
          <Select label="To" options={choices} value={after} onChange={setAfter} />
        </div>
      }
    >
      <Loaded query={diff}>
        {({ changes }) =>
          changes.length ? (
            <Diff titles={[before, after]} rows={changes} />
          ) : (
            <Empty icon={Equal} title="No differences" />
          )
        }
      </Loaded>
    </Card>
  );
}

function WarningsOf({ agent }: { agent?: Agent }) {
  return <Warnings of={useRpc(validateAgent, { agent }).data?.warnings ?? []} />;
}

export function Versions({ entry, editable }: { entry: AgentEntry; editable: boolean }) {
  const { name } = entry;
  const { edit, save } = useEdits(entry);
  const [rolled, setRolled] = useState<{ to: number; newest: AgentVersion }>();
  async function rollBack(version: number, notes: string) {
    await save();
    setRolled({ to: version, newest: await call(rollBackAgent, { name, version, notes }) });
  }
  const query = usePages(listAgentVersions, { name }, (page) =>
    page.versions.map((row) => ({ ...row, version: row.agent?.version ?? 0 })),
  );
  const choices = [...(entry.draft ? ["draft"] : []), ...(query.data ?? []).map((row) => row.version)].map(
    (version) => `${name}@${version}`,
  );
  return (
    <>
      {rolled && (
        <Notice tone={rolled.newest.unchanged ? "warn" : "info"}>
          {rolled.newest.unchanged
            ? `Nothing changed: version ${rolled.newest.agent?.version} is already the same as version ${rolled.to}.`
            : `Version ${rolled.to} is published again, as version ${rolled.newest.agent?.version}.`}{" "}
          {entry.draft && "The draft is kept, and the editor still shows it."}
        </Notice>
      )}
      {choices.length > 1 && <Changes key={choices[0]} choices={choices} />}
      <Loaded query={query} empty={<Empty icon={History} title="Never published" />}>
        {(rows) => (
          <Table
            label="Versions"
            rows={rows}
            rowKey={(row) => `${row.version}`}
            columns={[
              {
                title: "Version",
                cell: (row) => (
                  <a className="strong" href={`${href("agents", name)}?version=${row.version}`}>
                    v{row.version}
                  </a>
                ),
              },
              { title: "Notes", kind: "main", cell: (row) => row.notes || "–" },
              { title: "Author", cell: (row) => row.author },
              { title: "Published", cell: (row) => <When time={row.createTime} /> },
              editable && {
                title: "Actions",
                kind: "actions",
                cell: ({ version, agent }) =>
                  version !== entry.published?.version && (
                    <Ask
                      icon={Undo2}
                      label="Roll back"
                      title={`Roll back to v${version}`}
                      verb="Roll back"
                      act={(field) => rollBack(version, field("notes"))}
                    >
                      <p>Version {version} is published again, as the newest.</p>
                      {entry.rollout && <p>This ends the rollout of version {entry.rollout.version}.</p>}
                      {edit && <p>Your unsaved edits are saved as the draft first.</p>}
                      <WarningsOf agent={agent} />
                      <TextArea label="Release notes" name="notes" />
                    </Ask>
                  ),
              },
            ]}
          />
        )}
      </Loaded>
    </>
  );
}
