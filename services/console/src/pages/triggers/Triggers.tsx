import { KeyRound, Pencil, Play, Plus, Trash2, Zap } from "lucide-react";
import { useState } from "react";
import type { Trigger } from "@proto/agent_pb";
import { AgentService } from "@proto/agents_pb";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { POLL, usePages, useRpc } from "@/api/queries";
import { plainly } from "@/api/errors";
import { call } from "@/api/transport";
import { randomId } from "@/lib/browser";
import { href, navigate } from "@/lib/route";
import { StateBadge } from "@/run/parts";
import { Ask, SecretDialog } from "@/ui/dialogs";
import { TextArea } from "@/ui/fields";
import { Fold, Page, When } from "@/ui/layout";
import { Empty, Loaded } from "@/ui/states";
import { Table } from "@/ui/Table";
import { runsHref } from "../runs/filters";
import { Signing } from "./Signing";
import { saveTrigger, TriggerFields } from "./TriggerForm";

const { deleteTrigger, listTriggers, renewTriggerSecret, runTrigger } = AgentService.method;

function LastRun({ id }: { id: string }) {
  const { data } = useRpc(OrchestratorService.method.getRun, { id }, POLL);
  return <a href={href("runs", id)}>{data ? <StateBadge state={data.state} /> : "Open"}</a>;
}

function RunNow({ trigger: { name, user, source } }: { trigger: Trigger }) {
  const [requestId, setRequestId] = useState(randomId);
  async function run(field: (name: string) => string) {
    const { runId } = await call(runTrigger, { name, body: field("body"), requestId });
    setRequestId(randomId());
    if (!runId) throw new Error("It was skipped, because its last run is unfinished.");
    navigate("runs", runId);
  }
  return (
    <Ask icon={Play} title={`Run ${name} now`} verb="Run now" act={run}>
      <p>This starts a real run, as {user}.</p>
      {source.case === "webhook" && (
        <TextArea label="Body" name="body" className="mono" hint="What a sender would post." />
      )}
    </Ask>
  );
}

function Source({ trigger: { source } }: { trigger: Trigger }) {
  if (source.case !== "schedule") return "Webhook";
  return (
    <>
      <code>{source.value.cron}</code> {source.value.timezone || "UTC"}
    </>
  );
}

export function Triggers() {
  const query = usePages(
    listTriggers,
    {},
    (page) => page.triggers.map((row) => ({ ...row, trigger: row.trigger! })),
    POLL,
  );
  const [issued, setIssued] = useState<{ name: string; secret: string }>();
  const save = async (field: (name: string) => string) =>
    setIssued({ name: field("name"), secret: await saveTrigger(field) });

  return (
    <Page
      title="Triggers"
      about="Start runs on a schedule or from a signed webhook."
      actions={
        <Ask primary icon={Plus} label="New trigger" title="New trigger" verb="Create" act={save}>
          <TriggerFields />
        </Ask>
      }
    >
      <Loaded
        query={query}
        empty={
          <Empty icon={Zap} title="No triggers yet">
            Each firing starts exactly one run.
          </Empty>
        }
      >
        {(rows) => (
          <Table
            label="Triggers"
            rows={rows}
            rowKey={(row) => row.trigger.name}
            columns={[
              {
                title: "Trigger",
                kind: "main",
                cell: ({ trigger, lastProblem }) => (
                  <>
                    <p className="strong">{trigger.name}</p>
                    <p className="muted small clamp">{trigger.input}</p>
                    {trigger.source.case === "webhook" && (
                      <Fold className="bare" summary="Address and signing">
                        <Signing name={trigger.name} />
                      </Fold>
                    )}
                    <p className="error small">{plainly(lastProblem)}</p>
                  </>
                ),
              },
              { title: "Fired by", cell: ({ trigger }) => <Source trigger={trigger} /> },
              { title: "Agent", cell: ({ trigger }) => trigger.agent },
              { title: "Runs as", cell: ({ trigger }) => trigger.user },
              { title: "Next", cell: (row) => <When time={row.nextTime} /> },
              {
                title: "Last run",
                cell: (row) => (row.lastRunId ? <LastRun id={row.lastRunId} /> : "–"),
              },
              { title: "Runs", cell: ({ trigger }) => <a href={runsHref({ trigger: trigger.name })}>All runs</a> },
              {
                title: "Actions",
                kind: "actions",
                cell: ({ trigger, etag }) => (
                  <>
                    <RunNow trigger={trigger} />
                    {trigger.source.case === "webhook" && (
                      <Ask
                        icon={KeyRound}
                        title={`Renew the secret of ${trigger.name}`}
                        verb="Renew"
                        danger
                        act={() => call(renewTriggerSecret, { name: trigger.name }).then(setIssued)}
                      >
                        <p>
                          The old secret stops working at once. Deliveries are refused until the sender has the new one.
                        </p>
                      </Ask>
                    )}
                    <Ask icon={Pencil} title={`Edit ${trigger.name}`} verb="Save" act={save}>
                      <TriggerFields trigger={trigger} etag={etag} />
                    </Ask>
                    <Ask
                      icon={Trash2}
                      title={`Delete ${trigger.name}`}
                      verb="Delete"
                      danger
                      act={() => call(deleteTrigger, { name: trigger.name })}
                    >
                      <p>It will start no more runs.</p>
                    </Ask>
                  </>
                ),
              },
            ]}
          />
        )}
      </Loaded>
      {issued?.secret && (
        <SecretDialog title="Webhook signing secret" secret={issued.secret} onClose={() => setIssued(undefined)}>
          <Signing name={issued.name} />
        </SecretDialog>
      )}
    </Page>
  );
}
