// Pieces of a run that several pages show.
import { Download } from "lucide-react";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { RunState, type Plan, type Run } from "@proto/run_pb";
import { useAction } from "@/api/queries";
import { call } from "@/api/transport";
import { download } from "@/lib/browser";
import { words } from "@/lib/format";
import { Button } from "@/ui/buttons";
import { Badge, type Tone } from "@/ui/layout";
import { Notice, Problem } from "@/ui/states";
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

export function Ending({ run }: { run: Run }) {
  if (run.state === RunState.CANCELLED) {
    return <Notice tone={run.unknownOutcomes ? "bad" : undefined}>Stopped. {run.error?.message}</Notice>;
  }
  if (run.state !== RunState.FAILED) {
    return run.truncated ? <Notice tone="warn">An answer was cut short at the model’s output limit.</Notice> : null;
  }
  return (
    <Notice tone="bad">
      <span className="strong">{words(run.error?.reason)}:</span> {run.error?.message}
    </Notice>
  );
}

export function StreamNotices({ log, broken, error }: Watched) {
  return (
    <>
      {[...new Set(log.notices)].map((notice) => (
        <Notice key={notice}>{notice}</Notice>
      ))}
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
