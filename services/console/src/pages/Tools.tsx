import { Braces, Wrench } from "lucide-react";
import { useState } from "react";
import { Approver, Effect, type ToolDefinition } from "@proto/message_pb";
import { ToolService, type ToolStatus } from "@proto/tool_pb";
import { useRpc } from "@/api/queries";
import { count, words } from "@/lib/format";
import { useParam } from "@/lib/route";
import { IconButton } from "@/ui/buttons";
import { Dialog } from "@/ui/dialogs";
import { Code } from "@/ui/Exact";
import { SearchBox } from "@/ui/fields";
import { Badge, Facts, Page } from "@/ui/layout";
import { Empty, Loaded } from "@/ui/states";
import { Table } from "@/ui/Table";

type Row = { name: string; tool?: ToolDefinition; status?: ToolStatus };

function EffectBadge({ effect }: ToolDefinition) {
  if (effect === Effect.READ) return <Badge>Read</Badge>;
  return effect === Effect.IDEMPOTENT ? <Badge tone="info">Idempotent</Badge> : <Badge tone="warn">Write</Badge>;
}

function approval({ approval, approvalWhen, urlArgument }: ToolDefinition) {
  return words(Approver[approval]) + (approval !== Approver.NONE && (approvalWhen || urlArgument) ? ", at times" : "");
}

export function Tools() {
  const [search, setSearch] = useParam("query");
  const [shown, setShown] = useState<ToolDefinition>();
  const query = useRpc(ToolService.method.listTools, { withStatus: true }, { refetchInterval: 15_000 });
  const { tools = [], statuses = [] } = query.data ?? {};
  // A server that is down has a status but no definitions.
  const rows: Row[] = [...new Set([...tools, ...statuses].map(({ name }) => name))]
    .map((name) => ({
      name,
      tool: tools.find((tool) => tool.name === name),
      status: statuses.find((status) => status.name === name),
    }))
    .filter(({ name, tool }) => `${name} ${tool?.description ?? ""}`.toLowerCase().includes(search.toLowerCase()));
  const table = (
    <Table
      label="Tools"
      rows={rows}
      rowKey={(row) => row.name}
      columns={[
        {
          title: "Tool",
          kind: "main",
          cell: ({ name, tool, status }) => (
            <>
              <p className="strong mono">{name}</p>
              <p className="muted small clamp">{tool?.description}</p>
              <p className="error small">{status?.problem}</p>
            </>
          ),
        },
        {
          title: "Health",
          cell: ({ status }) =>
            status?.healthy ? <Badge tone="good">Healthy</Badge> : <Badge tone="bad">Failing</Badge>,
        },
        { title: "Effect", cell: ({ tool }) => tool && <EffectBadge {...tool} /> },
        { title: "Approval", cell: ({ tool }) => tool && approval(tool) },
        { title: "Origin", cell: ({ status }) => status?.origin },
        { title: "Calls", kind: "number", cell: ({ status }) => count(status?.calls ?? 0) },
        { title: "Errors", kind: "number", cell: ({ status }) => count(status?.errors ?? 0) },
        {
          title: "Details",
          kind: "actions",
          cell: ({ name, tool }) =>
            tool && <IconButton icon={Braces} label={`Details of ${name}`} onClick={() => setShown(tool)} />,
        },
      ]}
    />
  );
  return (
    <Page title="Tools" about="What agents can call. The operator's configuration defines them.">
      <div className="filters">
        <SearchBox label="Search tools" value={search} onChange={setSearch} />
      </div>
      <Loaded query={query}>{() => (rows.length ? table : <Empty icon={Wrench} title="No tool matches" />)}</Loaded>
      {shown && (
        <Dialog title={shown.name} onClose={() => setShown(undefined)}>
          <p className="prose">{shown.description}</p>
          <Facts
            of={{
              "Needs approval when": shown.approvalWhen && <code>{shown.approvalWhen}</code>,
              "Trusted hosts": shown.trustedHosts.join(", "),
            }}
          />
          <Code text={shown.inputSchemaJson} />
        </Dialog>
      )}
    </Page>
  );
}
