import { toJsonString } from "@bufbuild/protobuf";
import { Download, MessageSquare, RotateCcw, Square } from "lucide-react";
import { useState } from "react";
import { ExportRunResponseSchema, OrchestratorService } from "@proto/orchestrator_pb";
import { RunPurpose, RunState, type Run } from "@proto/run_pb";
import { useAgentNames } from "@/api/names";
import { POLL, useAction, useRpc } from "@/api/queries";
import { useMe, useWritesAgents } from "@/api/session";
import { call } from "@/api/transport";
import { download, randomId } from "@/lib/browser";
import { cost, count, duration, sum, tokens, versioned, words } from "@/lib/format";
import { href, navigate } from "@/lib/route";
import { sequels, type RunLog } from "@/run/log";
import { Artifacts, Ending, isOver, PlanSteps, StateBadge, StreamNotices } from "@/run/parts";
import { Rate } from "@/run/Rate";
import { useRunLog } from "@/run/useRunLog";
import { OpenCards } from "@/run/WaitCard";
import { Answer } from "@/ui/Answer";
import { Button } from "@/ui/buttons";
import { Citations } from "@/ui/Citations";
import { Ask } from "@/ui/dialogs";
import { Checkbox, TextArea, TextField } from "@/ui/fields";
import { Card, Facts, Page, When } from "@/ui/layout";
import { Sources } from "@/ui/Passage";
import { Loaded, Problem } from "@/ui/states";
import { Table } from "@/ui/Table";
import { SaveAsCase } from "../tests/Cases";
import { runsHref } from "./filters";
import { Labels } from "./parts";
import { Attachments } from "./Sent";
import { Waterfall } from "./Waterfall";

const { cancelRun, exportRun, getRun, replayRun, steerRun } = OrchestratorService.method;

function Steer({ id, over }: { id: string; over: boolean }) {
  const [requestId, setRequestId] = useState(randomId);
  async function send(field: (name: string) => string) {
    await call(steerRun, { id, input: field("input"), requestId });
    setRequestId(randomId());
  }
  return (
    <Ask icon={MessageSquare} label="Send a message" title="Send this run a message" verb="Send" gone={over} act={send}>
      <p>The agent gets it before its next model call. Calls that have not started are closed as not run.</p>
      <TextArea label="Message" name="input" required />
    </Ask>
  );
}

function Actions({ run }: { run: Run }) {
  const { id } = run;
  const agents = useAgentNames();
  const writes = useWritesAgents();
  const [requestId] = useState(randomId);
  const save = useAction(async () => {
    download(`${id}.json`, toJsonString(ExportRunResponseSchema, await call(exportRun, { id }), { prettySpaces: 2 }));
  });
  async function replay(field: (name: string) => string) {
    navigate(
      "runs",
      (await call(replayRun, { id, agent: field("agent").trim(), liveTools: Boolean(field("live")), requestId })).id,
    );
  }
  return (
    <>
      <Problem error={save.error} />
      <Steer id={id} over={isOver(run)} />
      {isOver(run) ? (
        <Ask key="replay" icon={RotateCcw} label="Replay" title="Replay this run" verb="Replay" act={replay}>
          <p>
            The same input and history run again, as a run of yours that joins no conversation. Tools answer from the
            recording, and no write goes out.
          </p>
          <TextField
            label="Agent"
            name="agent"
            placeholder={versioned(run.agent, run.agentVersion)}
            hint="A name, or name@3 for one version."
            suggest={agents}
          />
          <Checkbox label="Call tools for real instead, which can repeat a write" name="live" />
        </Ask>
      ) : (
        <Ask
          icon={Square}
          label="Cancel run"
          title="Cancel this run"
          verb="Cancel run"
          danger
          act={() => call(cancelRun, { id })}
        >
          <p>A write that is already on its way is finished and recorded first.</p>
        </Ask>
      )}
      {writes && isOver(run) && <SaveAsCase run={run} />}
      <Button icon={Download} busy={save.isPending} onClick={() => save.mutate()}>
        Export
      </Button>
    </>
  );
}

function totals(run: Run, log: RunLog) {
  const followed = [...sequels(log).values()];
  return {
    "Active time": duration(run.activeTime),
    Tokens: count(tokens(run.usage)),
    Cost: cost(run.usage),
    Retries: count(followed.filter((sequel) => sequel === "Retry").length),
    Failovers: count(followed.filter((sequel) => sequel === "Failover").length),
    Takeovers: count(sum([...log.steps.values()], (step) => Number(step.kind === "takeover"))),
  };
}

function Activity({ run }: { run: Run }) {
  return (
    <Table
      label="Activity by agent"
      rows={run.activity}
      rowKey={(row) => row.agent}
      columns={[
        { title: "Agent", kind: "main", cell: (row) => row.agent },
        { title: "Invoked", kind: "number", cell: (row) => row.invocations },
        { title: "Model steps", kind: "number", cell: (row) => row.steps },
        { title: "Tool calls", kind: "number", cell: (row) => sum(Object.values(row.toolCalls), Number) },
        { title: "Tokens", kind: "number", cell: (row) => count(tokens(row.usage)) },
        { title: "Cost", kind: "number", cell: (row) => cost(row.usage) },
      ]}
    />
  );
}

function Story({ read }: { read: Run }) {
  const me = useMe();
  const watched = useRunLog(read.id);
  const { log } = watched;
  const run = log.finished ?? read;
  const steps = [...log.steps.values()];
  const plan = steps.findLast((step) => step.plan)?.plan;
  const state = isOver(run) || !log.sequence ? run.state : log.waiting ? RunState.WAITING : RunState.RUNNING;
  return (
    <Citations value={run.citations}>
      <Facts
        of={{
          State: <StateBadge state={state} />,
          Agent: (
            <a href={href("agents", run.agent) + (run.agentVersion ? `?version=${run.agentVersion}` : "")}>
              {versioned(run.agent, run.agentVersion)}
            </a>
          ),
          User: run.user,
          "Started by": run.startedBy,
          Purpose: run.purpose > RunPurpose.ORDINARY && words(RunPurpose[run.purpose]),
          Started: <When time={run.createTime} />,
          Model: run.model,
          Trigger: run.trigger && <a href={runsHref({ trigger: run.trigger })}>{run.trigger}</a>,
          Conversation: run.user === me.user && run.purpose <= RunPurpose.ORDINARY && (
            <a href={href("chat", run.conversationId)}>Open in Chat</a>
          ),
          "Waits behind": state === RunState.QUEUED && run.waitingBehind && (
            <a href={href("runs", run.waitingBehind)}>An earlier run</a>
          ),
          "Replay of": run.replayOf && <a href={href("runs", run.replayOf, run.id)}>Compare with the original</a>,
          Labels: Object.keys(read.labels).length > 0 && <Labels run={read} />,
          Trace: run.traceId && <code>{run.traceId}</code>,
        }}
      />
      <StreamNotices {...watched} />
      <Ending run={run} />
      <OpenCards log={log} owner={run.user} />
      <Facts look="figures" of={totals(run, log)} />
      {plan && (
        <Card title="Plan">
          <PlanSteps plan={plan} />
        </Card>
      )}
      <Card title="Timeline" actions={!isOver(run) && <span className="muted small">{log.progress?.text}</span>}>
        <Waterfall log={log} run={run} />
      </Card>
      <div className="columns">
        <Card title="Input">
          <p className="prose">{run.input}</p>
          <Attachments runId={run.id} />
        </Card>
        <Card title="Output">
          {run.output ? <Answer text={run.output} /> : <p className="muted">{isOver(run) ? "None." : "None yet."}</p>}
          <Sources hits={run.citations} />
          <Artifacts run={run} />
          <div className="row small last">{isOver(run) && <Rate id={run.id} stored={read} />}</div>
        </Card>
      </div>
      {run.activity.length > 1 && <Activity run={run} />}
    </Citations>
  );
}

export function RunDetail({ id }: { id: string }) {
  const query = useRpc(
    getRun,
    { id },
    { refetchInterval: ({ state }) => !(state.data && isOver(state.data)) && POLL.refetchInterval },
  );
  return (
    <Page
      title="Run"
      parent="runs"
      about={<span className="mono">{id}</span>}
      actions={query.data && <Actions run={query.data} />}
    >
      <Loaded query={query}>{(run) => <Story read={run} />}</Loaded>
    </Page>
  );
}
