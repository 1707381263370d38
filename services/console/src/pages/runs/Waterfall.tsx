import * as icons from "lucide-react";
import type { Run } from "@proto/run_pb";
import { useIsAdmin } from "@/api/session";
import { useNow } from "@/lib/browser";
import { cost, count, elapsed, sum, tokens, words } from "@/lib/format";
import { isOpen, sequels, tree, type Branch, type RunLog, type Step } from "@/run/log";
import { PlanSteps } from "@/run/parts";
import { StepCard, waitOutcome, waitTitle } from "@/run/WaitCard";
import { Code } from "@/ui/Exact";
import { Facts, Fold } from "@/ui/layout";
import { ModelRequest } from "./Sent";

const ICONS: Record<Step["kind"], icons.LucideIcon> = {
  model: icons.Sparkles,
  tool: icons.Wrench,
  member: icons.Bot,
  context: icons.BookOpen,
  approval: icons.ShieldQuestionMark,
  plan: icons.ListChecks,
  wait: icons.Hourglass,
  message: icons.MessageSquare,
  summary: icons.FoldVertical,
  shortening: icons.Scissors,
  attempt: icons.Shuffle,
  takeover: icons.ServerCrash,
};

function title({ kind, name, wait }: Step) {
  if (wait) return waitTitle(wait);
  if (kind === "message") return `Message from ${name}`;
  if (kind === "attempt") return `${name || "The call"} failed`;
  if (kind === "approval") return name ? `Approval of ${name}` : "Question";
  return name || words(kind);
}

function Detail({ step, run }: { step: Step; run: Run }) {
  const admin = useIsAdmin();
  if (isOpen(step)) return <p>Its card is above the timeline.</p>;
  if (step.approval ?? step.wait) return <StepCard step={step} owner={run.user} />;
  if (step.plan) return <PlanSteps plan={step.plan} />;
  if (["takeover", "message", "summary", "shortening"].includes(step.kind)) return <p className="prose">{step.text}</p>;
  const { usage } = step;
  return (
    <>
      <Facts
        of={{
          Step: <code>{step.key}</code>,
          Agent: step.agent,
          Address: step.address && <code>{step.address}</code>,
          "Tokens in": usage && count(usage.inputTokens),
          "Tokens out": usage && count(usage.outputTokens),
          Cost: usage && cost(usage) + (usage.estimated ? " (estimated)" : ""),
        }}
      />
      {admin && step.kind === "model" && (
        <Fold summary="The request">
          <ModelRequest runId={run.id} step={step.key} />
        </Fold>
      )}
      {step.input && <Code text={step.input} />}
      {step.text && <Code text={step.text} />}
    </>
  );
}

function rows(branches: Branch[], depth = 0): { step: Step; depth: number }[] {
  return branches.flatMap(({ step, children }) => [{ step, depth }, ...rows(children, depth + 1)]);
}

/**
 * Places times along the track, from 0 to 1. A wait for a person can be days beside steps of a second, so the
 * gaps in which only waits are open are drawn no longer than a third of the rest.
 */
function scale(steps: Step[], end: number) {
  const edges = steps
    .map((step) => ({ ...step, kind: step.approval ? "wait" : step.kind }))
    .flatMap(({ kind, start, end: stop = end }) => [
      { kind, time: start, change: 1 },
      { kind, time: stop, change: -1 },
    ])
    .sort((a, b) => a.time - b.time);
  const open = { wait: 0, model: 0 };
  const gaps = edges.map(({ kind, time, change }, index) => {
    const gap = { time, length: time - (edges[index - 1]?.time ?? time), waiting: open.wait > 0 && !open.model };
    if (kind === "wait" || kind === "model") open[kind] += change;
    return gap;
  });
  const longestWait = (sum(gaps, (gap) => (gap.waiting ? 0 : gap.length)) + 1) / 3;
  let position = 0;
  const positions = new Map(
    gaps.map(({ time, length, waiting }) => [time, (position += waiting ? Math.min(length, longestWait) : length)]),
  );
  return (time: number) => positions.get(time)! / (position || 1);
}

export function Waterfall({ log, run }: { log: RunLog; run: Run }) {
  const now = useNow(!log.finished);
  const end = log.finished ? log.lastTime : Math.max(now, log.lastTime);
  const place = scale([...log.steps.values()], end);
  const followed = sequels(log);
  if (!log.steps.size) return <p className="muted">{log.finished ? "The run took no steps." : "No steps yet."}</p>;
  return (
    <div className="waterfall">
      {rows(tree(log)).map(({ step, depth }) => {
        const Icon = ICONS[step.kind];
        const until = step.end ?? end;
        const span = { left: `${place(step.start) * 100}%`, right: `${(1 - place(until)) * 100}%` };
        const summary = (
          <>
            <span className="line" style={{ paddingLeft: `${depth}rem` }}>
              <Icon /> <span className="clip">{title(step)}</span>
            </span>
            <span className="track">
              <span className={step.end || log.finished ? "bar" : "bar pulse"} style={span} />
            </span>
            <span className="muted small">
              {step.remark ??
                followed.get(step.id) ??
                (step.wait && waitOutcome(step.wait)) ??
                (step.failed ? "Failed" : tokens(step.usage) > 0 && `${count(tokens(step.usage))} tokens`)}
            </span>
            <span className="small">{until > step.start && elapsed(until - step.start)}</span>
          </>
        );
        return (
          <Fold key={step.id} className={`step ${step.failed ? "failed" : `is-${step.kind}`}`} summary={summary}>
            <Detail step={step} run={run} />
          </Fold>
        );
      })}
    </div>
  );
}
