import { timestampDate } from "@bufbuild/protobuf/wkt";
import { Check, Percent, Undo2 } from "lucide-react";
import type { ComponentProps } from "react";
import { AgentService, type AgentEntry, type RollOutAgentRequest, type Rollout } from "@proto/agents_pb";
import { OrchestratorService, type GetRunStatsResponse } from "@proto/orchestrator_pb";
import { Rating, RunState } from "@proto/run_pb";
import { POLL, useRpc } from "@/api/queries";
import { useIsAdmin, useWritesAgents } from "@/api/session";
import { call } from "@/api/transport";
import { cost, count, elapsed, percent, sum } from "@/lib/format";
import { Ask } from "@/ui/dialogs";
import { TextField } from "@/ui/fields";
import { Card } from "@/ui/layout";
import { SideBySide } from "@/ui/SideBySide";
import { Loaded } from "@/ui/states";
import { totals } from "../dashboard/totals";
import { runsHref, type RunFilter } from "../runs/filters";
import { Indexing } from "../runs/parts";
import { useEdits } from "./useEdits";

interface Props {
  entry: AgentEntry;
  rollout: Rollout;
}

export function ShareField(props: Omit<ComponentProps<typeof TextField>, "label">) {
  return (
    <TextField label="Share of new conversations, in %" name="percent" type="number" min={0} max={100} {...props} />
  );
}

function Actions({ entry, rollout: { version, stableVersion, percent } }: Props) {
  const { name } = entry;
  const { edit, save } = useEdits(entry);
  const act = async (action: RollOutAgentRequest["action"]) =>
    call(AgentService.method.rollOutAgent, { name, action, etag: await save() });
  const saving = edit && <p>Your unsaved edits are saved as the draft first.</p>;
  return (
    <>
      <Ask
        icon={Percent}
        label="Change share"
        title={`Change the share of ${name}@${version}`}
        verb="Change share"
        act={(field) => act({ case: "percent", value: Number(field("percent")) })}
      >
        <ShareField required defaultValue={percent} hint="Conversations that have begun keep their version." />
        {saving}
      </Ask>
      <Ask
        icon={Undo2}
        label="Undo"
        title={`Undo the rollout of ${name}`}
        verb="Undo"
        danger
        act={() => act({ case: "undo", value: true })}
      >
        <p>Every conversation gets version {stableVersion}, which is published again as the newest.</p>
        {saving}
      </Ask>
      <Ask
        icon={Check}
        label="Finish"
        title={`Finish the rollout of ${name}`}
        verb="Finish"
        act={() => act({ case: "finish", value: true })}
      >
        <p>Every conversation gets version {version}.</p>
        {saving}
      </Ask>
    </>
  );
}

function figures(stats: GetRunStatsResponse, filter: RunFilter) {
  const rows = stats.versions.filter((row) => row.agentVersion === filter.version);
  const { runs, failed, successRate, latency, costUsd, unpriced } = totals(rows);
  const linked = (text: string, more?: RunFilter) => <a href={runsHref({ ...filter, ...more })}>{text}</a>;
  return {
    "Finished runs": linked(count(runs)),
    "Success rate": successRate === null ? "–" : linked(percent(successRate), { state: RunState.SUCCEEDED }),
    Failed: linked(count(failed), { state: RunState.FAILED }),
    "Rated good": linked(count(sum(rows, (row) => row.ratedGood)), { rating: Rating.GOOD }),
    "Rated bad": linked(count(sum(rows, (row) => row.ratedBad)), { rating: Rating.BAD }),
    "Mean cost": runs ? linked(cost({ costUsd: costUsd / runs, unpriced })) : "–",
    "Mean latency": latency === null ? "–" : linked(elapsed(latency)),
  };
}

/** Both versions are counted over the same days, since the stable one has a longer past. */
function Sides({ entry: { name: agent }, rollout }: Props) {
  const whose = useIsAdmin() ? "Runs" : "Only your own runs";
  const query = useRpc(OrchestratorService.method.getRunStats, { agent, since: rollout.startTime }, POLL);
  return (
    <Loaded query={query}>
      {(stats) => {
        const from = timestampDate(stats.since!).toISOString().slice(0, 10);
        const side = (version: number, title: string) => ({ title, figures: figures(stats, { agent, version, from }) });
        return (
          <>
            {stats.indexing && <Indexing />}
            <SideBySide
              sides={[
                side(rollout.stableVersion, `v${rollout.stableVersion}, stable`),
                side(rollout.version, `v${rollout.version}, new`),
              ]}
            />
            <p className="small muted">
              {whose} that ended on {from} (UTC) or later.
            </p>
          </>
        );
      }}
    </Loaded>
  );
}

export function RolloutCard({ entry }: { entry: AgentEntry }) {
  const { rollout } = entry;
  if (!useWritesAgents() || !rollout) return null;
  return (
    <Card title={`Rollout of ${entry.name}`} actions={<Actions entry={entry} rollout={rollout} />}>
      <p>
        Version {rollout.version} gets {rollout.percent}% of new conversations, and version {rollout.stableVersion} the
        rest.
      </p>
      <Sides entry={entry} rollout={rollout} />
    </Card>
  );
}
