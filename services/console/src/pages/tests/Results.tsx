// A test's cases, each with the runs that were made of it.
import { CaseService, Change, TestState, type CaseResult, type Test, type Trial } from "@proto/cases_pb";
import { POLL, useAllPages } from "@/api/queries";
import { cost, elapsed, words } from "@/lib/format";
import { href } from "@/lib/route";
import { Badge, Fold, type Tone } from "@/ui/layout";
import { Loaded } from "@/ui/states";
import { nameOf } from "./parts";

const TONES: Partial<Record<Change, Tone>> = {
  [Change.BETTER]: "good",
  [Change.WORSE]: "warn",
  [Change.REGRESSED]: "bad",
};

const passes = (trials: Trial[]) => trials.filter((trial) => !trial.misses.length).length;
const tally = (trials: Trial[]) => `${passes(trials)} of ${trials.length}`;
const failed = ({ trials }: CaseResult) => passes(trials) < trials.length;

function Trials({ title, trials }: { title: string; trials: Trial[] }) {
  return (
    <div className="stack">
      <p className="strong">{title}</p>
      {trials.map(({ runId, misses, output, usage, activeSeconds, modelLabelled }, index) => (
        <div key={index} className="stack">
          <p className="row small muted">
            <Badge tone={misses.length ? "bad" : "good"}>{misses.length ? "Missed" : "Passed"}</Badge>
            {elapsed(activeSeconds * 1000)} · {cost(usage)} {runId && <a href={href("runs", runId)}>View run</a>}
          </p>
          {output && <p className="code">{output}</p>}
          {misses.map((miss, index) => (
            <p key={index} className="small error prose">
              {miss}
            </p>
          ))}
          {modelLabelled && modelLabelled.score > 0 && (
            <p className="small prose">
              <Badge tone="info">Model-labelled</Badge> {modelLabelled.score} of 5, by {modelLabelled.model}:{" "}
              {modelLabelled.reason}
            </p>
          )}
        </div>
      ))}
    </div>
  );
}

function Result({ test, result }: { test: Test; result: CaseResult }) {
  const { name, input, trials, baselineTrials, change } = result;
  return (
    <Fold
      summary={
        <>
          <span className="clip grow strong">{name || input}</span>
          <span className="muted">
            {baselineTrials.length > 0 && `${tally(baselineTrials)} → `}
            {trials.length ? tally(trials) : "No run"}
          </span>
          {change ? (
            <Badge tone={TONES[change]}>{words(Change[change])}</Badge>
          ) : (
            trials.length > 0 && (
              <Badge tone={failed(result) ? "bad" : "good"}>{failed(result) ? "Missed" : "Passed"}</Badge>
            )
          )}
        </>
      }
    >
      <p className="prose">{input}</p>
      <div className="columns">
        {test.baseline && <Trials title={`${nameOf(test.baseline)}, baseline`} trials={baselineTrials} />}
        <Trials title={nameOf(test.agent)} trials={trials} />
      </div>
    </Fold>
  );
}

/** All are read, so that the worst can come first once the test has ended. */
export function Results({ test, ...which }: { test: Test; id: string; against: string }) {
  const running = test.state === TestState.RUNNING;
  const query = useAllPages(CaseService.method.listCaseResults, which, running ? POLL : undefined);
  return (
    <Loaded query={query}>
      {(pages) => {
        const results = pages.flatMap((page) => page.results);
        if (!running) results.sort((a, b) => b.change - a.change || Number(failed(b)) - Number(failed(a)));
        return (
          <div className="stack">
            {results.map((result) => (
              <Result key={result.position} test={test} result={result} />
            ))}
          </div>
        );
      }}
    </Loaded>
  );
}
