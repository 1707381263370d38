import { toJson } from "@bufbuild/protobuf";
import { timestampDate, timestampFromDate } from "@bufbuild/protobuf/wkt";
import { Download, ScrollText } from "lucide-react";
import { AdminService, AuditEventSchema, type AuditEvent } from "@proto/admin_pb";
import { allPages, POLL, useAction, usePages } from "@/api/queries";
import { download } from "@/lib/browser";
import { useParam } from "@/lib/route";
import { Button } from "@/ui/buttons";
import { Code } from "@/ui/Exact";
import { SearchBox, TextField } from "@/ui/fields";
import { Fold, Page } from "@/ui/layout";
import { Empty, Loaded, Problem } from "@/ui/states";
import { Table } from "@/ui/Table";

const { listAuditEvents } = AdminService.method;

/** A time of day on a local date, if the text is one. */
function at(day: string, time: string) {
  const date = new Date(`${day}T${time}`);
  return date.getFullYear() >= 1970 && date.getFullYear() < 9999 ? timestampFromDate(date) : undefined;
}

function Actor({ event }: { event: AuditEvent }) {
  const { by_key: id, by_key_name: name } = JSON.parse(event.detailsJson || "{}");
  return (
    <>
      {event.actor}
      {id && (
        <p className="muted small">
          {name} <span className="mono">{id}</span>
        </p>
      )}
    </>
  );
}

function targetOf({ action, target, detailsJson }: AuditEvent) {
  const name = action.startsWith("key.") && JSON.parse(detailsJson).name;
  return name ? `${name} (${target})` : target || "Details";
}

export function Audit() {
  const [query, setQuery] = useParam("query");
  const [action, setAction] = useParam("action");
  const [from, setFrom] = useParam("from");
  const [to, setTo] = useParam("to");
  const filter = { query, action, since: at(from, "00:00"), until: at(to, "23:59:59.999") };
  const events = usePages(listAuditEvents, filter, (page) => page.events, POLL);
  const save = useAction(async () => {
    const all = (await allPages(listAuditEvents, filter)).flatMap((page) => page.events);
    download(
      "audit.json",
      JSON.stringify(
        all.map((event) => toJson(AuditEventSchema, event)),
        null,
        2,
      ),
    );
  });
  return (
    <Page
      title="Audit"
      about="Every change and decision. An export holds all that matches the filters."
      actions={
        <Button icon={Download} busy={save.isPending} onClick={() => save.mutate()}>
          Export
        </Button>
      }
    >
      <Problem error={save.error} />
      <div className="filters">
        <SearchBox label="Search the log" value={query} onChange={setQuery} />
        <SearchBox label="Action, such as agent." value={action} onChange={setAction} />
        <div className="line">
          <TextField label="From" type="date" value={from} onChange={setFrom} />
          to
          <TextField label="To" type="date" value={to} onChange={setTo} />
        </div>
      </div>
      <Loaded query={events} empty={<Empty icon={ScrollText} title="No event matches" />}>
        {(rows) => (
          <Table
            label="Audit events"
            rows={rows}
            rowKey={(event) => event.id}
            columns={[
              { title: "Time", cell: ({ time }) => time && timestampDate(time).toLocaleString() },
              { title: "Actor", cell: (event) => <Actor event={event} /> },
              { title: "Action", cell: (event) => <code>{event.action}</code> },
              {
                title: "Target",
                kind: "main",
                cell: (event) => (
                  <Fold className="bare" summary={targetOf(event)}>
                    <Code text={event.detailsJson} />
                  </Fold>
                ),
              },
            ]}
          />
        )}
      </Loaded>
    </Page>
  );
}
