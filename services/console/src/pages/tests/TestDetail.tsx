import { Square } from "lucide-react";
import { useEffect } from "react";
import { CaseService, TestState, type Difference, type Test, type TestSide } from "@proto/cases_pb";
import { refresh, useRpc } from "@/api/queries";
import { call } from "@/api/transport";
import { cost, count, elapsed, money, plural, tokens } from "@/lib/format";
import { href } from "@/lib/route";
import { Ask } from "@/ui/dialogs";
import { Badge, Card, Facts, Page, When } from "@/ui/layout";
import { SideBySide } from "@/ui/SideBySide";
import { Loaded, Notice } from "@/ui/states";
import { Bars } from "../dashboard/charts";
import { nameOf, TestBadge } from "./parts";
import { Results } from "./Results";

const { cancelTest, getTest } = CaseService.method;

/** `gain` is the direction in which it is better to differ. */
function differs(difference: Difference | undefined, format: (size: number) => string, gain: 1 | -1) {
  if (!difference) return null;
  const { amount, withinNoise, pValue } = difference;
  if (!amount) return "None";
  const better = amount * gain > 0;
  return (
    <>
      {amount > 0 ? "+" : "−"}
      {format(Math.abs(amount))}{" "}
      <span title={`p = ${pValue.toPrecision(2)}`}>
        {withinNoise ? (
          <Badge>Within the noise</Badge>
        ) : (
          <Badge tone={better ? "good" : "bad"}>{better ? "Better" : "Worse"}</Badge>
        )}
      </span>
    </>
  );
}

function figuresOf({ trials, passed, usage, activeSeconds, judgeUsage }: TestSide) {
  if (!trials) return {};
  return {
    "Runs passed": `${count(passed)} of ${count(trials)}`,
    "Mean cost": cost({ costUsd: (usage?.costUsd ?? 0) / trials, unpriced: usage?.unpriced }),
    "Mean time": elapsed((activeSeconds * 1000) / trials),
    "Cost of all runs": cost(usage),
    "Cost of the judge": tokens(judgeUsage) > 0 && cost(judgeUsage),
  };
}

function Figures({ test: { agent, baseline, comparison } }: { test: Test }) {
  if (!agent?.trials) return null;
  if (!baseline) return <Facts look="figures" of={figuresOf(agent)} />;
  const unpriced = agent.usage?.unpriced || baseline.usage?.unpriced;
  const difference = comparison && {
    "Runs passed": differs(comparison.passing, (share) => `${Number((share * 100).toFixed(1))} points`, 1),
    "Mean cost": unpriced ? "Unknown" : differs(comparison.costUsd, money, -1),
    "Mean time": differs(comparison.seconds, (seconds) => elapsed(seconds * 1000), -1),
  };
  return (
    <Card
      title="Against the baseline"
      actions={comparison && `${plural(comparison.better, "case")} better, ${count(comparison.worse)} worse`}
    >
      <SideBySide
        sides={[
          { title: `${nameOf(baseline)}, baseline`, figures: figuresOf(baseline) },
          { title: nameOf(agent), figures: figuresOf(agent) },
          ...(difference ? [{ title: "Difference", figures: difference }] : []),
        ]}
      />
      <p className="small muted">
        A difference is within the noise if agents that are alike would show one as large more than 1 time in 20.
      </p>
    </Card>
  );
}

export function TestDetail({ id, against }: { id: string; against: string }) {
  const query = useRpc(
    getTest,
    { id, against },
    { refetchInterval: ({ state }) => state.data?.state === TestState.RUNNING && 1000 },
  );
  const running = query.data?.state === TestState.RUNNING;
  // The last results come in as it ends.
  useEffect(() => (running ? () => void refresh() : undefined), [running]);
  return (
    <Page
      title={query.data ? `Test of ${nameOf(query.data.agent)}` : "Test"}
      parent="tests"
      about={<span className="mono">{id}</span>}
      actions={
        running && (
          <Ask
            icon={Square}
            label="Cancel test"
            title="Cancel this test"
            verb="Cancel test"
            danger
            act={() => call(cancelTest, { id })}
          >
            <p>The results so far are kept.</p>
          </Ask>
        )
      }
    >
      <Loaded query={query}>
        {(test) => (
          <>
            <Facts
              of={{
                State: <TestBadge state={test.state} />,
                Agent: test.agent && <a href={href("agents", test.agent.name)}>{nameOf(test.agent)}</a>,
                Baseline: against ? (
                  <a href={href("tests", against)}>{nameOf(test.baseline)}, in another test</a>
                ) : (
                  nameOf(test.baseline)
                ),
                Cases: count(test.cases),
                Repeats: count(test.repeats),
                Judge: test.judgeModel,
                User: test.user,
                Started: <When time={test.createTime} />,
              }}
            />
            {running && (
              <div role="status">
                <Bars
                  rows={[
                    {
                      label: "Progress",
                      text: `${count(test.trialsDone)} of ${count(test.trials)} runs done`,
                      share: test.trialsDone / test.trials,
                    },
                  ]}
                />
              </div>
            )}
            {test.verdict && <Notice tone={test.state === TestState.FAILED ? "bad" : "info"}>{test.verdict}</Notice>}
            <Figures test={test} />
            <Results test={test} id={id} against={against} />
          </>
        )}
      </Loaded>
    </Page>
  );
}
