import { ChartNoAxesGantt, Columns2 } from "lucide-react";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { Rating, RunPurpose, RunState, RunStateSchema } from "@proto/run_pb";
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
import { Indexing, LabelFilter, Labels, VersionFilter } from "./parts";
import { RunDetail } from "./RunDetail";

const STATES = RunStateSchema.values.map(
  ({ number, localName }) => [number, number ? words(localName) : "Any state"] as const,
);

const RATINGS = [
  [Rating.UNSPECIFIED, "Any rating"],
  [Rating.GOOD, "Rated good"],
  [Rating.BAD, "Rated bad"],
] as const;

function RunList() {
  const admin = useIsAdmin();
  const [query, setQuery] = useParam("query");
  const [agent, setAgent] = useParam("agent");
  const [user, setUser] = useParam("user");
  const [stateParam, setState] = useParam("state", "0");
  const state = STATES[Number(stateParam)]?.[0] ?? RunState.UNSPECIFIED;
  const [ratingParam, setRating] = useParam("rating", "0");
  const rating = RATINGS[Number(ratingParam)]?.[0] ?? Rating.UNSPECIFIED;
  const [versionParam, setVersion] = useParam("version");
  const agentVersion = agent && /^\d{1,9}$/.test(versionParam) ? Number(versionParam) : undefined;
  const [pickedParam, setPicked] = useParam("picked");
  const picked = pickedParam.split(",").filter(Boolean);
  const { chips, addLabel, fields } = useLinkedFilters();
  const runs = usePages(
    OrchestratorService.method.listRuns,
    { query, agent, user, state, rating, agentVersion, ...fields },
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
        <SearchBox label="Search input or id" maxLength={2000} value={query} onChange={setQuery} />
        {admin && <SearchBox label="User" value={user} onChange={setUser} />}
        <Select
          label="Agent"
          options={[["", "Any agent"], ...new Set([...useAgentNames(), agent].filter(Boolean))]}
          value={agent}
          onChange={(name) => (setAgent(name), setVersion(""))}
        />
        {agent && <VersionFilter agent={agent} value={String(agentVersion ?? "")} onChange={setVersion} />}
        <Select label="State" options={STATES} value={state} onChange={setState} />
        <Select label="Rating" options={RATINGS} value={rating} onChange={setRating} />
        <LabelFilter onAdd={addLabel} />
        {chips.map(({ text, remove }) => (
          <Chip key={text} text={text} onRemove={remove} />
        ))}
      </div>
      {runs.firstPage?.indexing && <Indexing />}
      <Loaded
        query={runs}
        empty={
          <Empty
            icon={ChartNoAxesGantt}
            title={query || agent || user || state || rating || chips.length ? "No run matches" : "No runs yet"}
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
                  <>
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
                    <Labels run={run} />
                  </>
                ),
              },
              {
                title: "State",
                cell: (run) => (
                  <>
                    <StateBadge state={run.state} />{" "}
                    {run.delay && <Badge tone="warn">{words(run.delay.cause?.reason)}</Badge>}{" "}
                    {run.unknownOutcomes > 0 && <Badge tone="bad">Outcome unknown</Badge>}{" "}
                    {run.purpose > RunPurpose.ORDINARY && <Badge>{words(RunPurpose[run.purpose])}</Badge>}{" "}
                    {run.rating > 0 && (
                      <Badge tone={run.rating === Rating.GOOD ? "good" : "bad"}>{RATINGS[run.rating]?.[1]}</Badge>
                    )}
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
