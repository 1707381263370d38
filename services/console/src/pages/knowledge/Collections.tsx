import { FileText, Library, Share2, Trash2 } from "lucide-react";
import { useState } from "react";
import { RetrievalService, type Collection } from "@proto/retrieval_pb";
import { reasonOf } from "@/api/errors";
import { usePages } from "@/api/queries";
import { useIsAdmin, useMe } from "@/api/session";
import { call } from "@/api/transport";
import { bytes, count, plural } from "@/lib/format";
import { href } from "@/lib/route";
import { Ask } from "@/ui/dialogs";
import { Checkbox } from "@/ui/fields";
import { Badge, Page, When } from "@/ui/layout";
import { Empty, Loaded, Warnings } from "@/ui/states";
import { Table } from "@/ui/Table";
import { Upload } from "./Upload";

const { deleteCollection, deleteDocument, listCollections, listDocuments, shareCollection } = RetrievalService.method;

interface ActionsProps {
  of: Collection;
  /** Takes the reply's notices, which name the agents that a change affects. */
  onDone: (reply: { notices: string[] }) => void;
}

function Actions({ of: { name: collection, user, shared, documents }, onDone }: ActionsProps) {
  const [inUse, setInUse] = useState(false);
  const admin = useIsAdmin();
  const own = useMe().user === user;
  const verb = shared ? "Stop sharing" : "Share";
  async function remove(field: (name: string) => string) {
    try {
      onDone(await call(deleteCollection, { collection, user, force: Boolean(field("force")) }));
    } catch (error) {
      setInUse(reasonOf(error) === "COLLECTION_IN_USE");
      throw error;
    }
  }
  return (
    <>
      {admin && (
        <Ask
          icon={Share2}
          title={`${verb} ${collection}`}
          verb={verb}
          act={() => call(shareCollection, { collection, user, shared: !shared }).then(onDone)}
        >
          <p>Everyone in the tenant can search a shared collection.</p>
        </Ask>
      )}
      {(admin || own) && (
        <Ask icon={Trash2} title={`Delete ${collection}`} verb="Delete" danger act={remove}>
          <p>This deletes {plural(documents, "document")} for good.</p>
          {inUse && <Checkbox label="Delete it even though agents use it" name="force" />}
        </Ask>
      )}
    </>
  );
}

export function Collections({ user }: { user: string }) {
  const query = usePages(listCollections, { user }, (page) => page.collections);
  const [notices, setNotices] = useState<string[]>([]);
  return (
    <>
      <Upload user={user} />
      <Warnings of={notices.map((message) => ({ field: "", message }))} />
      <Loaded
        query={query}
        empty={
          <Empty icon={Library} title="No collections yet">
            Your first upload makes one.
          </Empty>
        }
      >
        {(rows) => (
          <Table
            label="Collections"
            rows={rows}
            rowKey={(row) => href(row.name, row.user)}
            columns={[
              {
                title: "Collection",
                kind: "main",
                cell: (row) => <a href={href("knowledge", row.name, row.user)}>{row.name}</a>,
              },
              { title: "Owner", cell: (row) => row.user },
              {
                title: "Access",
                cell: (row) => (row.shared ? <Badge tone="info">Shared</Badge> : <Badge>Private</Badge>),
              },
              { title: "Documents", kind: "number", cell: (row) => count(row.documents) },
              { title: "Passages", kind: "number", cell: (row) => count(row.chunks) },
              {
                title: "Actions",
                kind: "actions",
                cell: (row) => <Actions of={row} onDone={(reply) => setNotices(reply.notices)} />,
              },
            ]}
          />
        )}
      </Loaded>
    </>
  );
}

export function Documents({ collection, owner }: { collection: string; owner: string }) {
  const own = useMe().user === owner;
  const editable = useIsAdmin() || own;
  // Only an admin may name another user. Others reach a shared collection by its name alone.
  const user = editable ? owner : "";
  const query = usePages(listDocuments, { collection, user }, (page) => page.documents);
  return (
    <Page title={collection} parent="knowledge" about={`A collection of ${owner}.`}>
      {editable && <Upload user={user} collection={collection} />}
      <Loaded query={query} empty={<Empty icon={FileText} title="No documents" />}>
        {(rows) => (
          <Table
            label="Documents"
            rows={rows}
            rowKey={(row) => row.name}
            columns={[
              { title: "Document", kind: "main", cell: (row) => row.name },
              { title: "Size", kind: "number", cell: (row) => bytes(Number(row.sizeBytes)) },
              { title: "Passages", kind: "number", cell: (row) => count(row.chunks) },
              { title: "Updated", cell: (row) => <When time={row.updateTime} /> },
              editable && {
                title: "Actions",
                kind: "actions",
                cell: ({ name }) => (
                  <Ask
                    icon={Trash2}
                    title={`Delete ${name}`}
                    verb="Delete"
                    danger
                    act={() => call(deleteDocument, { collection, name, user })}
                  >
                    <p>Agents will no longer find it.</p>
                  </Ask>
                ),
              },
            ]}
          />
        )}
      </Loaded>
    </Page>
  );
}
