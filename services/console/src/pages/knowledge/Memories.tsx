import { Brain, Plus, Trash2 } from "lucide-react";
import { MemoryKind, MemoryService, type Memory } from "@proto/memory_pb";
import { usePages, useRpc } from "@/api/queries";
import { call } from "@/api/transport";
import { words } from "@/lib/format";
import { useParam } from "@/lib/route";
import { Ask } from "@/ui/dialogs";
import { SearchBox, TextArea } from "@/ui/fields";
import { Badge, When } from "@/ui/layout";
import { Empty, Loaded } from "@/ui/states";
import { Table } from "@/ui/Table";

const { deleteMemory, listMemories, saveMemory, searchMemories } = MemoryService.method;

function MemoryTable({ rows, user }: { rows: Memory[]; user: string }) {
  if (!rows.length) {
    return (
      <Empty icon={Brain} title="No memories">
        Agents keep facts with the memory_save tool, and whole exchanges when long-term memory is on.
      </Empty>
    );
  }
  return (
    <Table
      label="Memories"
      rows={rows}
      rowKey={(row) => row.id}
      columns={[
        { title: "Memory", kind: "main", cell: (row) => <span className="prose">{row.text}</span> },
        { title: "Kind", cell: (row) => <Badge>{words(MemoryKind[row.kind])}</Badge> },
        { title: "Saved", cell: (row) => <When time={row.createTime} /> },
        {
          title: "Actions",
          kind: "actions",
          cell: ({ id, text }) => (
            <Ask
              icon={Trash2}
              title="Forget this memory"
              verb="Forget"
              danger
              act={() => call(deleteMemory, { id, user })}
            >
              <p className="clamp">{text}</p>
            </Ask>
          ),
        },
      ]}
    />
  );
}

export function Memories({ user }: { user: string }) {
  const [query, setQuery] = useParam("query");
  const listed = usePages(listMemories, { user }, (page) => page.memories);
  const found = useRpc(searchMemories, query ? { query, user, limit: 20 } : null);
  return (
    <>
      <div className="filters">
        <SearchBox label="Search memories" value={query} onChange={setQuery} />
        {!user && (
          <Ask
            icon={Plus}
            label="Add a fact"
            title="Add a fact"
            verb="Remember"
            act={(field) => call(saveMemory, { text: field("text") })}
          >
            <TextArea label="Fact" name="text" required maxLength={16_000} />
          </Ask>
        )}
      </div>
      {query ? (
        <Loaded query={found}>{({ memories }) => <MemoryTable rows={memories} user={user} />}</Loaded>
      ) : (
        <Loaded query={listed}>{(rows) => <MemoryTable rows={rows} user={user} />}</Loaded>
      )}
    </>
  );
}
