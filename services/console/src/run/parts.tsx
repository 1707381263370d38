// Pieces of a run that several pages show.
import { timestampMs } from "@bufbuild/protobuf/wkt";
import { Download, LoaderCircle, Wrench } from "lucide-react";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { RunState, type Delay, type Plan, type Run } from "@proto/run_pb";
import { plainly } from "@/api/errors";
import { useAction } from "@/api/queries";
import { call } from "@/api/transport";
import { download, useNow } from "@/lib/browser";
import { plural, words } from "@/lib/format";
import { Button } from "@/ui/buttons";
import { Code } from "@/ui/Exact";
import { Badge, Fold, type Tone } from "@/ui/layout";
import { Notice, Problem } from "@/ui/states";
import type { Step } from "./log";
import type { Watched } from "./useRunLog";

const TONES: Partial<Record<RunState, Tone>> = {
  [RunState.RUNNING]: "info",
  [RunState.WAITING]: "warn",
  [RunState.SUCCEEDED]: "good",
  [RunState.FAILED]: "bad",
};

export const isOver = (run: Run) => [RunState.SUCCEEDED, RunState.FAILED, RunState.CANCELLED].includes(run.state);

export function StateBadge({ state }: { state: RunState }) {
  return <Badge tone={TONES[state]}>{words(RunState[state])}</Badge>;
}

/** All that a reader must know of how a run ended, even one that succeeded. */
export function Ending({ run }: { run: Run }) {
  const { state, error, unknownOutcomes, divergences } = run;
  return (
    <>
      {state === RunState.CANCELLED && <Notice>Stopped. {error?.message}</Notice>}
      {state === RunState.FAILED && (
        <Notice tone="bad">
          <span className="strong">{words(error?.reason)}:</span> {plainly(error?.message ?? "")}
        </Notice>
      )}
      {isOver(run) && unknownOutcomes > 0 && (
        <Notice tone="bad">
          {plural(unknownOutcomes, "call")} may or may not have taken effect. Check the other system.
        </Notice>
      )}
      {divergences > 0 && <Notice tone="warn">{plural(divergences, "call")} held back, and not sent.</Notice>}
      {run.truncated && <Notice tone="warn">An answer was cut short at the model’s output limit.</Notice>}
    </>
  );
}

type Call = Pick<Step, "name" | "input" | "text" | "failed" | "remark">;

export function ToolCall({ call: { name, input, text, failed, remark }, busy }: { call: Call; busy?: boolean }) {
  return (
    <Fold
      summary={
        <>
          {busy ? <LoaderCircle className="spin" /> : <Wrench />} <code>{name}</code>
          <span className="clip grow muted">{input}</span>
          {(remark || failed) && <Badge tone={failed ? "bad" : "warn"}>{remark ?? "Failed"}</Badge>}
        </>
      }
    >
      {input && <Code text={input} />}
      {text && <Code text={text} />}
    </Fold>
  );
}

function Delayed({ delay: { cause, retryTime } }: { delay: Delay }) {
  const seconds = Math.ceil(((retryTime ? timestampMs(retryTime) : 0) - useNow(true)) / 1000);
  return (
    <Notice tone="warn">
      <span className="strong">{words(cause?.reason)}:</span> {plainly(cause?.message ?? "")}. The run waits, within its
      time limit. <span aria-live="off">{seconds > 0 ? `Next try in ${seconds} s.` : "Trying again…"}</span>
    </Notice>
  );
}

export function StreamNotices({ log, broken, error }: Watched) {
  return (
    <>
      {[...new Set(log.notices)].map((notice) => (
        <Notice key={notice}>{plainly(notice)}</Notice>
      ))}
      {log.delay && <Delayed delay={log.delay} />}
      {broken && <Notice tone="warn">The connection broke. Reconnecting… The run carries on meanwhile.</Notice>}
      <Problem error={error} />
    </>
  );
}

export function PlanSteps({ plan }: { plan: Plan }) {
  return (
    <ol className="plan">
      {plan.steps.map((step) => (
        <li key={step.id}>
          <Badge>{step.id}</Badge> {step.description} {step.uses && <code>{step.uses}</code>}{" "}
          {step.after.length > 0 && <span className="muted small">after {step.after.join(", ")}</span>}
        </li>
      ))}
    </ol>
  );
}

export function Artifacts({ run }: { run: Run }) {
  const save = useAction(async (name: string) => {
    download(name, (await call(OrchestratorService.method.getArtifact, { runId: run.id, name })).text);
  });
  if (!run.artifacts.length) return null;
  return (
    <div className="row">
      {run.artifacts.map((name) => (
        <Button key={name} icon={Download} onClick={() => save.mutate(name)}>
          {name}
        </Button>
      ))}
      <Problem error={save.error} />
    </div>
  );
}
