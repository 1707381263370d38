// Folds a run's events into the steps that the chat and the waterfall show.
import { timestampMs } from "@bufbuild/protobuf/wkt";
import type { Usage } from "@proto/message_pb";
import type { Approval, Plan, Progress, Run, RunEvent } from "@proto/run_pb";
import { plural } from "@/lib/format";

export interface Step {
  id: string;
  kind: "model" | "tool" | "member" | "context" | "approval" | "plan" | "failover" | "takeover";
  /** The step's path in the run. A member's steps start with the member's own. */
  key: string;
  agent: string;
  /** The model, tool or member. */
  name: string;
  start: number;
  end?: number;
  input?: string;
  text: string;
  aside?: boolean;
  failed?: boolean;
  /** A word on how a tool call ended, where that was unusual. */
  remark?: string;
  usage?: Usage;
  approval?: Approval;
  plan?: Plan;
}

export interface RunLog {
  /** Of the last stored event: where to rejoin. */
  sequence: bigint;
  lastTime: number;
  steps: ReadonlyMap<string, Step>;
  notices: readonly string[];
  waiting: boolean;
  progress?: Progress;
  finished?: Run;
}

export const EMPTY_LOG: RunLog = { sequence: 0n, lastTime: 0, steps: new Map(), notices: [], waiting: false };

export function fold(before: RunLog, event: RunEvent): RunLog {
  const time = event.time ? timestampMs(event.time) : before.lastTime;
  const log = event.sequence ? { ...before, sequence: event.sequence, lastTime: time } : before;
  const { step: key, agent, kind } = event;
  const put = (kind: Step["kind"], change: Partial<Step>, id = `${kind}:${key}`): RunLog => {
    const step = log.steps.get(id) ?? { id, kind, key, agent, name: "", start: time, text: "" };
    return { ...log, steps: new Map(log.steps).set(id, { ...step, ...change }) };
  };

  switch (kind.case) {
    case "modelStarted":
      return put("model", { aside: kind.value.aside });
    case "textDelta": {
      const step = log.steps.get(`model:${key}`);
      const codePoints = Array.from(step?.text ?? "");
      if (step?.end || kind.value.offset > codePoints.length) return log;
      return put("model", { text: codePoints.slice(0, kind.value.offset).join("") + kind.value.text });
    }
    case "textDiscarded":
      return put("model", { text: "" });
    case "modelFinished": {
      const { model, text, usage, aside } = kind.value;
      return put("model", { name: model, text, usage, aside, end: time });
    }
    case "modelFailed": {
      const { model, error, usage } = kind.value;
      return put("failover", { name: model, text: error?.message ?? "", usage, end: time }, `${event.sequence}`);
    }
    case "toolStarted":
      return put("tool", { name: kind.value.tool, input: kind.value.argumentsJson });
    case "toolFinished": {
      const { tool, result, isError, outcomeUnknown, replayed, diverged } = kind.value;
      const remark = outcomeUnknown ? "Outcome unknown" : diverged ? "Held back" : replayed ? "Replayed" : undefined;
      return put("tool", { name: tool, text: result, failed: isError || outcomeUnknown, remark, end: time });
    }
    case "approvalRequested":
    case "approvalDecided": {
      const { approval } = kind.value;
      const end = kind.case === "approvalDecided" ? time : undefined;
      return put("approval", { name: approval?.tool ?? "", approval, end }, `approval:${approval?.id}`);
    }
    case "contextAssembled": {
      const { historyMessages, memories, sources, notices } = kind.value;
      const text = `${plural(historyMessages, "earlier message")}, ${plural(sources.length, "passage")}, ${memories} from memory`;
      return {
        ...put("context", { text, start: before.lastTime || time, end: time }),
        notices: [...log.notices, ...notices],
      };
    }
    case "memberStarted":
      return put("member", { name: agent, input: kind.value.input });
    case "memberFinished": {
      const { output, error } = kind.value;
      return put("member", { text: error?.message ?? output, failed: Boolean(error), end: time });
    }
    case "plan":
      return put("plan", { plan: kind.value, end: time });
    case "progress":
      return { ...log, progress: kind.value };
    case "runWaiting":
      return { ...log, waiting: true };
    case "runResumed": {
      const text = `The run's process ${kind.value.handedOver ? "shut down" : "died or froze"}, and the run went on from its log.`;
      return {
        ...(kind.value.takeover ? put("takeover", { text, end: time }, `${event.sequence}`) : log),
        waiting: false,
      };
    }
    case "runFinished":
      return { ...log, waiting: false, finished: kind.value.run };
    default:
      return log;
  }
}

export interface Branch {
  step: Step;
  children: Branch[];
}

/** The steps in order, with each member's own beneath it. */
export function tree(log: RunLog): Branch[] {
  const roots: Branch[] = [];
  const members: Branch[] = [];
  for (const step of log.steps.values()) {
    const branch = { step, children: [] };
    const parent = members.findLast((member) => step.key.startsWith(`${member.step.key}/`));
    (parent?.children ?? roots).push(branch);
    if (step.kind === "member") members.push(branch);
  }
  return roots;
}

export function pendingApprovals(log: RunLog) {
  if (log.finished) return [];
  return [...log.steps.values()].flatMap(({ approval }) => (approval && !approval.decision ? [approval] : []));
}
