import { AlarmClock, KeyRound, MessageCircleQuestionMark, Radio, Wrench, type LucideIcon } from "lucide-react";
import { WaitKind } from "@proto/message_pb";
import { WaitEnd, type Wait } from "@proto/run_pb";
import { useMe } from "@/api/session";
import { textOf } from "@/lib/json";
import { Code, Exact } from "@/ui/Exact";
import { Badge, Facts, When } from "@/ui/layout";
import { Notice } from "@/ui/states";
import { ApprovalCard } from "./ApprovalCard";
import { lateAnswers, LateNotice } from "./late";
import { CLOSINGS, isOpen, type RunLog, type Step } from "./log";
import { Reply } from "./Reply";

const KINDS: Partial<Record<WaitKind, [LucideIcon, (name: string) => string]>> = {
  [WaitKind.QUESTION]: [MessageCircleQuestionMark, () => "Question"],
  [WaitKind.CALLER_TOOL]: [Wrench, (name) => `The caller's tool ${name}`],
  [WaitKind.TIMER]: [AlarmClock, () => "Sleep"],
  [WaitKind.EVENT]: [Radio, (name) => `The event ${name}`],
  [WaitKind.SIGN_IN]: [KeyRound, (name) => `Sign-in to ${name}`],
};

export const waitTitle = ({ kind, name }: Wait) => KINDS[kind]?.[1](name) ?? "Wait";

export function waitOutcome({ kind, end, isError, answeredBy }: Wait) {
  if (!end) return "Waiting";
  if (kind === WaitKind.TIMER && end <= WaitEnd.EXPIRED) return "Over";
  if (CLOSINGS[end]) return CLOSINGS[end];
  const refusal = kind === WaitKind.CALLER_TOOL ? "Failed" : "Declined";
  return `${isError ? refusal : kind === WaitKind.EVENT ? "Sent" : "Answered"}${answeredBy && ` by ${answeredBy}`}`;
}

/** `owner` is the run's. */
export function WaitCard({ wait, owner }: { wait: Wait; owner: string }) {
  const { id, kind, end, answerJson } = wait;
  const Icon = KINDS[kind]?.[0] ?? AlarmClock;
  const forOwner = useMe().user !== owner && kind === WaitKind.SIGN_IN;
  return (
    <article className="approval stack" data-pending={!end} aria-label={waitTitle(wait)}>
      <div className="approval-head row">
        <Icon />
        <p className="grow strong">{waitTitle(wait)}</p>
        <Badge tone={end ? "plain" : "warn"}>{waitOutcome(wait)}</Badge>
      </div>
      <LateNotice id={id} outcome={end ? `${waitOutcome(wait)}.` : ""} />
      <p className="prose">
        <Exact text={wait.prompt} />
      </p>
      {kind === WaitKind.CALLER_TOOL && <Code text={wait.argumentsJson} whole />}
      {kind === WaitKind.CALLER_TOOL && !end && (
        <Notice>The program that started the run should answer this. Answer here only if it cannot.</Notice>
      )}
      {kind !== WaitKind.SIGN_IN && answerJson && answerJson !== "null" && <Code text={textOf(answerJson)} />}
      <Facts
        of={{
          Agent: wait.agent,
          [kind === WaitKind.TIMER ? "Wakes" : "Expires"]: !end && wait.expireTime && <When time={wait.expireTime} />,
          Note: kind !== WaitKind.TIMER && wait.note,
        }}
      />
      {!end &&
        kind !== WaitKind.TIMER &&
        (forOwner ? <Notice>Only {owner} can sign in.</Notice> : <Reply wait={wait} />)}
    </article>
  );
}

export function StepCard({ step: { approval, wait }, owner }: { step: Step; owner: string }) {
  return approval ? <ApprovalCard approval={approval} /> : wait && <WaitCard wait={wait} owner={owner} />;
}

/** The waits that are open, and those to which this person's answer came too late. */
export function OpenCards({ log, owner }: { log: RunLog; owner: string }) {
  const late = lateAnswers.use();
  return [...log.steps.values()]
    .filter((step) => (isOpen(step) && !log.finished) || late.has(step.id))
    .map((step) => <StepCard key={step.id} step={step} owner={owner} />);
}
