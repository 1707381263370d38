// Folds a run's events into the steps that the chat and the waterfall show.
import { timestampMs } from "@bufbuild/protobuf/wkt";
import type { ToolCall, Usage } from "@proto/message_pb";
import {
  Decision,
  WaitEnd,
  type Approval,
  type Delay,
  type Plan,
  type Progress,
  type Run,
  type RunEvent,
  type Wait,
} from "@proto/run_pb";
import { count, plural } from "@/lib/format";

export interface Step {
  id: string;
  kind:
    | "model"
    | "tool"
    | "member"
    | "context"
    | "approval"
    | "wait"
    | "message"
    | "summary"
    | "shortening"
    | "plan"
    | "attempt"
    | "takeover";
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
  /** The calls that a model asked for. */
  calls?: ToolCall[];
  /** Where a call went. */
  address?: string;
  failed?: boolean;
  /** A word on how it ended or where it stands, if that is unusual. */
  remark?: string;
  usage?: Usage;
  approval?: Approval;
  wait?: Wait;
  plan?: Plan;
}

export interface RunLog {
  /** Of the last stored event: where to rejoin. */
  sequence: bigint;
  lastTime: number;
  steps: ReadonlyMap<string, Step>;
  notices: readonly string[];
  waiting: boolean;
  /** The provider's trouble that the run sits out, until anything comes of it again. */
  delay?: Delay;
  progress?: Progress;
  finished?: Run;
}

export const EMPTY_LOG: RunLog = { sequence: 0n, lastTime: 0, steps: new Map(), notices: [], waiting: false };

/** The ways in which a wait closes with no answer. */
export const CLOSINGS: Partial<Record<WaitEnd, string>> = {
  [WaitEnd.EXPIRED]: "Expired",
  [WaitEnd.WITHDRAWN]: "Withdrawn",
  [WaitEnd.STEERED]: "Closed by a message",
  [WaitEnd.RUN_ENDED]: "Closed as the run ended",
  [WaitEnd.ABANDONED]: "Closed as another branch failed",
};

/** What a call's last card says of it, if the call was not then made. */
function settledAs({ decision, closedAs }: Approval) {
  if (closedAs || decision === Decision.REJECT) return "Not run";
  return decision === Decision.SKIP ? "Skipped" : decision === Decision.ALREADY_DONE ? "Already done" : undefined;
}

const MOVING_ON = ["textDelta", "modelFinished", "toolFinished", "contextAssembled", "runWaiting", "runFinished"];

export function fold(before: RunLog, event: RunEvent): RunLog {
  const time = event.time ? timestampMs(event.time) : before.lastTime;
  const { step: key, agent, kind } = event;
  const timed = event.sequence ? { ...before, sequence: event.sequence, lastTime: time } : before;
  const log = timed.delay && MOVING_ON.includes(kind.case ?? "") ? { ...timed, delay: undefined } : timed;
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
      return put("model", { text: kind.value.text });
    case "modelFinished": {
      const { model, text, usage, aside, toolCalls: calls } = kind.value;
      return put("model", { name: model, text, usage, aside, calls, end: time });
    }
    case "modelFailed": {
      const { model, error, usage } = kind.value;
      return put("attempt", { name: model, text: error?.message ?? "", usage, end: time }, `${event.sequence}`);
    }
    case "toolStarted":
      return put("tool", { name: kind.value.tool, input: kind.value.argumentsJson, address: kind.value.address });
    case "toolFinished": {
      const { tool, result, isError, outcomeUnknown, replayed, diverged, toolCallId } = kind.value;
      const steps = [...log.steps.values()];
      const card = steps.findLast((step) => step.key === key && step.approval)?.approval;
      const asked = steps.flatMap((step) => step.calls ?? []).findLast((call) => call.id === toolCallId);
      const input = log.steps.get(`tool:${key}`)?.input ?? card?.argumentsJson ?? asked?.argumentsJson;
      const remark = outcomeUnknown
        ? "Outcome unknown"
        : diverged
          ? "Held back"
          : replayed
            ? "Replayed"
            : card && settledAs(card);
      const failed = outcomeUnknown || (isError && !remark);
      return put("tool", { name: tool, input, text: result, failed, remark, end: time });
    }
    case "approvalRequested":
    case "approvalDecided": {
      const { approval } = kind.value;
      const end = kind.case === "approvalDecided" ? time : undefined;
      return put("approval", { name: approval?.tool ?? "", approval, end }, approval?.id);
    }
    case "waitOpened":
    case "waitClosed":
      return put("wait", { wait: event.wait, end: event.wait?.end ? time : undefined }, event.wait?.id);
    case "runSteered": {
      const { id, user, input } = kind.value;
      return put("message", { name: user, text: input, remark: "Not yet heard", end: time }, id);
    }
    case "steeringHeard": {
      const steps = new Map(log.steps);
      for (const step of kind.value.ids.flatMap((id) => steps.get(id) ?? []))
        steps.set(step.id, { ...step, remark: undefined });
      return { ...log, steps };
    }
    case "contextCompacted": {
      const { messages, summary } = kind.value;
      return put(
        "summary",
        { name: `Summary of ${plural(messages, "message")}`, text: summary, end: time },
        `${event.sequence}`,
      );
    }
    case "requestShortened": {
      const { tokensBefore, tokensAfter, shortenedParts, droppedMessages } = kind.value;
      const text =
        `A request did not fit the model, and was cut from about ${count(tokensBefore)} tokens to ${count(tokensAfter)}: ` +
        `${plural(shortenedParts, "part")} shortened and ${plural(droppedMessages, "message")} dropped.`;
      const noted = put("shortening", { name: "Request shortened", text, end: time }, `${event.sequence}`);
      return {
        ...noted,
        notices: [...log.notices, "A request did not fit the model, so some of its text was left out."],
      };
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
    case "runDelayed":
      return { ...log, delay: kind.value };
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

export const isOpen = ({ approval, wait, end }: Step) => Boolean(approval ?? wait) && !end;

/** What followed each failed attempt at a model call, by its id: a model that was tried before, or a new one. */
export function sequels(log: RunLog) {
  const attempts = [...log.steps.values()].filter((step) => step.kind === "attempt" && step.name);
  return new Map(
    attempts.flatMap(({ id, key }, index) => {
      const next = attempts.slice(index + 1).find((later) => later.key === key) ?? log.steps.get(`model:${key}`);
      const again = attempts.slice(0, index + 1).some((earlier) => earlier.key === key && earlier.name === next?.name);
      return next?.name ? [[id, again ? "Retry" : "Failover"] as const] : [];
    }),
  );
}
