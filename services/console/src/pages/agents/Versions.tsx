import { Equal, History, Undo2 } from "lucide-react";
import { useState } from "react";
import { AgentService, type AgentEntry } from "@proto/agents_pb";
import { usePages, useRpc } from "@/api/queries";
import { call } from "@/api/transport";
import { Ask } from "@/ui/dialogs";
import { Diff } from "@/ui/Diff";
import { Select, TextArea } from "@/ui/fields";
import { Card, When } from "@/ui/layout";
import { Empty, Loaded } from "@/ui/states";
import { Table } from "@/ui/Table";

const { diffAgents, listAgentVersions, rollBackAgent } = AgentService.method;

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

export function Versions({ entry, editable }: { entry: AgentEntry; editable: boolean }) {
  const { name } = entry;
  const query = usePages(listAgentVersions, { name }, (page) =>
    page.versions.map((row) => ({ ...row, version: row.agent?.version ?? 0 })),
  );
  const choices = [...(entry.draft ? ["draft"] : []), ...(query.data ?? []).map((row) => row.version)].map(
    (version) => `${name}@${version}`,
  );
  return (
    <>
      {choices.length > 1 && <Changes key={choices[0]} choices={choices} />}
      <Loaded query={query} empty={<Empty icon={History} title="Never published" />}>
        {(rows) => (
          <Table
            label="Versions"
            rows={rows}
            rowKey={(row) => `${row.version}`}
            columns={[
              { title: "Version", cell: (row) => <span className="strong">v{row.version}</span> },
              { title: "Notes", kind: "main", cell: (row) => row.notes || "–" },
              { title: "Author", cell: (row) => row.author },
              { title: "Published", cell: (row) => <When time={row.createTime} /> },
              editable && {
                title: "Actions",
                kind: "actions",
                cell: ({ version }) =>
                  version !== entry.published?.version && (
                    <Ask
                      icon={Undo2}
                      label="Roll back"
                      title={`Roll back to v${version}`}
                      verb="Roll back"
                      act={(field) => call(rollBackAgent, { name, version, notes: field("notes") })}
                    >
                      <p>Version {version} is published again, as the newest.</p>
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
