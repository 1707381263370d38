import { timestampFromDate } from "@bufbuild/protobuf/wkt";
import { ChartColumn } from "lucide-react";
import { AgentService } from "@proto/agents_pb";
import { OrchestratorService, type FailureStats, type RunStats } from "@proto/orchestrator_pb";
import { ModelRouterService, type Quota } from "@proto/router_pb";
import { RunState } from "@proto/run_pb";
import { POLL, useAllPages, useRpc } from "@/api/queries";
import { useIsAdmin } from "@/api/session";
import { cost, count, elapsed, money, percent, plural, words } from "@/lib/format";
import { useParam } from "@/lib/route";
import { Select } from "@/ui/fields";
import { Card, Facts, Page } from "@/ui/layout";
import { Empty, Loaded } from "@/ui/states";
import { RolloutCard } from "../agents/Rollout";
import { runsHref } from "../runs/filters";
import { Indexing } from "../runs/parts";
import { Bars, DailyChart } from "./charts";
import { totals } from "./totals";

const PERIODS = [7, 30, 90];
const DAY_MS = 86_400_000;

function Charts({ stats, days }: { stats: RunStats[]; days: string[] }) {
  const all = totals(stats);
  const daily = days.map((day) => totals(stats.filter((row) => row.day === day)));
  const from = days[0];
  const linked = (text: string, state?: RunState) => <a href={runsHref({ from, state })}>{text}</a>;
  const link = (day: string) => runsHref({ from: day, to: day });
  const series = (key: Exclude<keyof typeof all, "unpriced">, name: string, tone: string) => ({
    name,
    tone,
    values: daily.map((day) => day[key]),
  });
  return (
    <>
      <Facts
        look="figures"
        of={{
          "Finished runs": linked(count(all.runs)),
          Failed: linked(count(all.failed), RunState.FAILED),
          "Success rate": all.successRate === null ? "–" : linked(percent(all.successRate), RunState.SUCCEEDED),
          "Mean latency": linked(elapsed(all.latency ?? 0)),
          Cost: linked(cost(all)),
        }}
      />
      <div className="columns broad">
        <DailyChart
          title="Runs"
          days={days}
          link={link}
          format={count}
          series={[
            series("succeeded", "Succeeded", "good"),
            series("failed", "Failed", "bad"),
            series("cancelled", "Cancelled", "plain"),
          ]}
        />
        <DailyChart
          title="Success rate"
          days={days}
          link={link}
          format={percent}
          top={1}
          series={[series("successRate", "Success", "good")]}
        />
        <DailyChart
          title="Mean latency, without waits"
          days={days}
          link={link}
          format={elapsed}
          series={[series("latency", "Latency", "info")]}
        />
        {(all.costUsd > 0 || !all.unpriced) && (
          <DailyChart
            title={all.unpriced ? "Cost, of models that have a price" : "Cost"}
            days={days}
            link={link}
            format={money}
            series={[{ ...series("costUsd", "Cost", "info"), texts: daily.map(cost) }]}
          />
        )}
      </div>
    </>
  );
}

function Failures({ failures, from }: { failures: FailureStats[]; from?: string }) {
  const byCause = new Map<string, { agent: string; reason: string; runs: number }>();
  for (const { agent, reason, runs } of failures) {
    const label = `${words(reason)}, in ${agent}`;
    byCause.set(label, { agent, reason, runs: Number(runs) + (byCause.get(label)?.runs ?? 0) });
  }
  const causes = [...byCause].sort(([, a], [, b]) => b.runs - a.runs).slice(0, 8);
  return (
    <Bars
      rows={causes.map(([label, { agent, reason, runs }]) => ({
        label,
        text: plural(runs, "run"),
        share: runs / causes[0]![1].runs,
        tone: "bad",
        link: runsHref({ from, agent, reason, state: RunState.FAILED }),
      }))}
    />
  );
}

function MostUsed({ stats, from }: { stats: RunStats[]; from?: string }) {
  const agents = [...new Set(stats.map((row) => row.agent))]
    .map((agent) => ({ agent, ...totals(stats.filter((row) => row.agent === agent)) }))
    .sort((a, b) => b.runs - a.runs)
    .slice(0, 8);
  return (
    <Bars
      rows={agents.map(({ agent, runs, ...spent }) => ({
        label: agent,
        link: runsHref({ from, agent }),
        text: `${plural(runs, "run")} · ${cost(spent)}`,
        share: runs / agents[0]!.runs,
      }))}
    />
  );
}

function Quotas({ quotas }: { quotas: Quota[] }) {
  if (!quotas.length) return <p className="muted">No quota applies to you.</p>;
  const rows = quotas.map(({ name, limit, used }) => {
    const format = name.includes("calls") ? count : money;
    const left = Math.max(limit - used, 0);
    return {
      label: words(name.replace("_usd", "")),
      text: `${format(left)} of ${format(limit)} left`,
      share: left && left / limit,
      tone: left > limit / 10 ? "good" : "bad",
    };
  });
  return <Bars rows={rows} />;
}

export function Dashboard() {
  const [param, setParam] = useParam("days", "30");
  const period = PERIODS.find((days) => days === Number(param)) ?? 30;
  const days = Array.from({ length: period }, (_, index) =>
    new Date(Date.now() - (period - 1 - index) * DAY_MS).toISOString().slice(0, 10),
  );
  const query = useRpc(OrchestratorService.method.getRunStats, { since: timestampFromDate(new Date(days[0]!)) }, POLL);
  const usage = useRpc(ModelRouterService.method.getUsage, { pageSize: 1 }, POLL);
  const agents = useAllPages(AgentService.method.listAgents, {}).data?.flatMap((page) => page.agents);
  const { stats = [], failures = [], indexing } = query.data ?? {};
  return (
    <Page
      title="Dashboard"
      about={`${useIsAdmin() ? "The tenant's" : "Your"} finished runs, by UTC day.`}
      actions={
        <div className="filters">
          <Select
            label="Period"
            options={PERIODS.map((length) => [length, `Last ${length} days`] as const)}
            value={period}
            onChange={setParam}
          />
        </div>
      }
    >
      {indexing && <Indexing />}
      {agents?.map((entry) => (
        <RolloutCard key={entry.name} entry={entry} />
      ))}
      <Loaded query={query}>
        {() =>
          stats.length ? (
            <Charts stats={stats} days={days} />
          ) : (
            <Empty icon={ChartColumn} title="No run finished in this period" />
          )
        }
      </Loaded>
      <div className="columns broad">
        {stats.length > 0 && (
          <Card title="Most-used agents">
            <MostUsed stats={stats} from={days[0]} />
          </Card>
        )}
        {failures.length > 0 && (
          <Card title="Why runs failed">
            <Failures failures={failures} from={days[0]} />
          </Card>
        )}
        <Card title="Quota left today">
          <Loaded query={usage}>{({ quotas }) => <Quotas quotas={quotas} />}</Loaded>
        </Card>
      </div>
    </Page>
  );
}
