import { ChartNoAxesGantt, Columns2 } from "lucide-react";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { RunPurpose, RunState, RunStateSchema } from "@proto/run_pb";
import { useAgentNames } from "@/api/names";
import { POLL, usePages } from "@/api/queries";
import { useIsAdmin } from "@/api/session";
import { cost, count, duration, tokens, versioned, words } from "@/lib/format";
import { href, navigate, useParam, useRoute } from "@/lib/route";
import { StateBadge } from "@/run/parts";
import { Button } from "@/ui/buttons";
import { Chip, SearchBox, Select } from "@/ui/fields";
import { Badge, Page, When } from "@/ui/layout";
import { Empty, Loaded } from "@/ui/states";
import { Table } from "@/ui/Table";
import { Compare } from "./Compare";
import { useLinkedFilters } from "./filters";
import { RunDetail } from "./RunDetail";

const STATES = RunStateSchema.values.map(
  ({ number, localName }) => [number, number ? words(localName) : "Any state"] as const,
);

function RunList() {
  const admin = useIsAdmin();
  const [query, setQuery] = useParam("query");
  const [agent, setAgent] = useParam("agent");
  const [user, setUser] = useParam("user");
  const [stateParam, setState] = useParam("state", "0");
  const state = STATES[Number(stateParam)]?.[0] ?? RunState.UNSPECIFIED;
  const [pickedParam, setPicked] = useParam("picked");
  const picked = pickedParam.split(",").filter(Boolean);
  const { chips, fields } = useLinkedFilters();
  const runs = usePages(
    OrchestratorService.method.listRuns,
    { query, agent, user, state, ...fields },
    (page) => page.runs,
    POLL,
  );
  const toggle = (id: string) =>
    setPicked((picked.includes(id) ? picked.filter((other) => other !== id) : [...picked.slice(-1), id]).join());
  return (
    <Page
      title="Runs"
      about="Every run, step by step. Tick two to compare them."
      actions={
        <Button icon={Columns2} disabled={picked.length < 2} onClick={() => navigate("runs", ...picked)}>
          Compare
        </Button>
      }
    >
      <div className="filters">
        <SearchBox label="Search input or id" value={query} onChange={setQuery} />
        {admin && <SearchBox label="User" value={user} onChange={setUser} />}
        <Select
          label="Agent"
          options={[["", "Any agent"], ...new Set([...useAgentNames(), agent].filter(Boolean))]}
          value={agent}
          onChange={setAgent}
        />
        <Select label="State" options={STATES} value={state} onChange={setState} />
        {chips.map(({ text, set }) => (
          <Chip key={text} text={text} onRemove={() => set("")} />
        ))}
      </div>
      <Loaded
        query={runs}
        empty={
          <Empty
            icon={ChartNoAxesGantt}
            title={query || agent || user || state || chips.length ? "No run matches" : "No runs yet"}
          >
            <a href={href("chat")}>Start one in Chat</a>
          </Empty>
        }
      >
        {(rows) => (
          <Table
            label="Runs"
            rows={rows}
            rowKey={(run) => run.id}
            columns={[
              {
                title: "Input",
                kind: "main",
                cell: (run) => (
                  <div className="line">
                    <input
                      type="checkbox"
                      aria-label={`Compare ${run.id}`}
                      checked={picked.includes(run.id)}
                      onChange={() => toggle(run.id)}
                    />
                    <a className="clamp" href={href("runs", run.id)}>
                      {run.input.trim() || run.id}
                    </a>
                  </div>
                ),
              },
              {
                title: "State",
                cell: (run) => (
                  <>
                    <StateBadge state={run.state} />{" "}
                    {run.unknownOutcomes > 0 && <Badge tone="bad">Outcome unknown</Badge>}{" "}
                    {run.purpose > RunPurpose.ORDINARY && <Badge>{words(RunPurpose[run.purpose])}</Badge>}
                    {run.state === RunState.FAILED && <p className="error small">{words(run.error?.reason)}</p>}
                  </>
                ),
              },
              { title: "Agent", cell: (run) => versioned(run.agent, run.agentVersion) },
              admin && { title: "User", cell: (run) => run.user },
              { title: "Time", kind: "number", cell: (run) => duration(run.activeTime) },
              { title: "Tokens", kind: "number", cell: (run) => count(tokens(run.usage)) },
              { title: "Cost", kind: "number", cell: (run) => cost(run.usage) },
              { title: "Started", cell: (run) => <When time={run.createTime} /> },
            ]}
          />
        )}
      </Loaded>
    </Page>
  );
}

export function Runs() {
  const [, id, other] = useRoute().path;
  if (id && other) return <Compare first={id} second={other} />;
  return id ? <RunDetail key={id} id={id} /> : <RunList />;
}
