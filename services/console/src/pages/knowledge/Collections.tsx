import { FileText, Library, Share2, Trash2 } from "lucide-react";
import { RetrievalService, type Collection } from "@proto/retrieval_pb";
import { usePages } from "@/api/queries";
import { useIsAdmin, useMe } from "@/api/session";
import { call } from "@/api/transport";
import { bytes, count, plural } from "@/lib/format";
import { href } from "@/lib/route";
import { Ask } from "@/ui/dialogs";
import { Badge, Page, When } from "@/ui/layout";
import { Empty, Loaded } from "@/ui/states";
import { Table } from "@/ui/Table";
import { Upload } from "./Upload";

const { deleteCollection, deleteDocument, listCollections, listDocuments, shareCollection } = RetrievalService.method;

function Actions({ name: collection, user, shared, documents }: Collection) {
  const admin = useIsAdmin();
  const own = useMe().user === user;
  const verb = shared ? "Stop sharing" : "Share";
  return (
    <>
      {admin && (
        <Ask
          icon={Share2}
          title={`${verb} ${collection}`}
          verb={verb}
          act={() => call(shareCollection, { collection, user, shared: !shared })}
        >
          <p>Everyone in the tenant can search a shared collection.</p>
        </Ask>
      )}
      {(admin || own) && (
        <Ask
          icon={Trash2}
          title={`Delete ${collection}`}
          verb="Delete"
          danger
          act={() => call(deleteCollection, { collection, user })}
        >
          <p>This deletes {plural(documents, "document")} for good.</p>
        </Ask>
      )}
    </>
  );
}

export function Collections({ user }: { user: string }) {
  const query = usePages(listCollections, { user }, (page) => page.collections);
  return (
    <>
      <Upload user={user} />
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
              { title: "Actions", kind: "actions", cell: (row) => <Actions {...row} /> },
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
