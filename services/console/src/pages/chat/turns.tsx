// One exchange, drawn from its run's events while it lasts and from stored messages afterwards.
import { Bot, ListChecks, LoaderCircle, Paperclip, Wrench } from "lucide-react";
import type { ReactNode } from "react";
import type { Turn } from "@proto/memory_pb";
import { Speaker } from "@proto/message_pb";
import { OrchestratorService } from "@proto/orchestrator_pb";
import type { Run } from "@proto/run_pb";
import { useRpc } from "@/api/queries";
import { duration, money, plural, tokens } from "@/lib/format";
import { href } from "@/lib/route";
import { ApprovalCard, Outcome } from "@/run/ApprovalCard";
import { pendingApprovals, tree, type Branch, type Step } from "@/run/log";
import { Artifacts, Ending, isOver, PlanSteps, StreamNotices } from "@/run/parts";
import { useRunLog } from "@/run/useRunLog";
import { CopyButton } from "@/ui/buttons";
import { CITATION, Citations } from "@/ui/Citations";
import { Code } from "@/ui/Exact";
import { Badge, Fold } from "@/ui/layout";
import { Markdown } from "@/ui/Markdown";
import { Sources } from "@/ui/Passage";

interface ExchangeProps {
  runId: string;
  run?: Run;
  question: string;
  files: string[];
  answer: string;
  children: ReactNode;
}

const NO_CITATIONS: Run["citations"] = [];

function Exchange({ runId, run, question, files, answer, children }: ExchangeProps) {
  const over = !run || isOver(run);
  return (
    <>
      <div className="question">
        <span className="sr-only">You: </span>
        {question}
        {files.map((name, index) => (
          <span key={index} className="row small">
            <Paperclip /> {name}
          </span>
        ))}
      </div>
      <div className="answer stack">
        <span className="sr-only">{run?.agent ?? "Agent"}: </span>
        <Citations value={run?.citations ?? NO_CITATIONS}>{children}</Citations>
        {run && over && (
          <>
            <Ending run={run} />
            <Sources hits={run.citations} />
            <Artifacts run={run} />
          </>
        )}
        <div className="row small muted">
          {over && answer && <CopyButton text={answer} label="Copy answer" />}
          {run &&
            over &&
            [run.agent, duration(run.activeTime), plural(tokens(run.usage), "token"), money(run.usage?.costUsd)].join(
              " · ",
            )}
          <a href={href("runs", runId)}>View run</a>
        </div>
      </div>
    </>
  );
}

type Call = Pick<Step, "name" | "input" | "text" | "failed" | "remark">;

function ToolCall({ call: { name, input, text, failed, remark }, busy }: { call: Call; busy?: boolean }) {
  return (
    <Fold
      summary={
        <>
          {busy ? <LoaderCircle className="spin" /> : <Wrench />} <code>{name}</code>
          <span className="clip grow muted">{input}</span>
          {remark ? <Badge tone="warn">{remark}</Badge> : failed && <Badge tone="bad">Failed</Badge>}
        </>
      }
    >
      {input && <Code text={input} />}
      {text && <Code text={text} />}
    </Fold>
  );
}

function Steps({ branches, over }: { branches: Branch[]; over: boolean }) {
  return branches.map(({ step, children }) => {
    const { id, kind, approval, plan } = step;
    const busy = !step.end && !over;
    if (kind === "model" && step.text && !step.aside) return <Markdown key={id} text={step.text} />;
    if (kind === "tool") return <ToolCall key={id} call={step} busy={busy} />;
    if (approval?.decision) {
      return (
        <Fold
          key={id}
          summary={
            <>
              <Outcome approval={approval} /> {approval.tool || approval.reason}
            </>
          }
        >
          <ApprovalCard approval={approval} />
        </Fold>
      );
    }
    if (plan) {
      return (
        <Fold
          key={id}
          summary={
            <>
              <ListChecks /> Plan of {plural(plan.steps.length, "step")}
            </>
          }
        >
          <PlanSteps plan={plan} />
        </Fold>
      );
    }
    if (kind !== "member") return null;
    return (
      <Fold
        key={id}
        summary={
          <>
            {busy ? <LoaderCircle className="spin" /> : <Bot />} {step.name}{" "}
            {step.failed && <Badge tone="bad">Failed</Badge>}
          </>
        }
      >
        <Steps branches={children} over={over} />
        {step.failed && <p className="error">{step.text}</p>}
      </Fold>
    );
  });
}

export function LiveTurn({ run: listed, files, enabled }: { run: Run; files: string[]; enabled: boolean }) {
  const watched = useRunLog(listed.id, enabled);
  const { log } = watched;
  // A listed run's input is cut short.
  const { data: whole } = useRpc(OrchestratorService.method.getRun, log.finished ? null : { id: listed.id });
  const run = log.finished ?? whole ?? listed;
  const branches = tree(log);
  const said = branches.findLast(({ step }) => step.kind === "model" && !step.aside)?.step.text;
  const pending = pendingApprovals(log);
  return (
    <Exchange runId={run.id} run={run} question={run.input} files={files} answer={run.output}>
      {/* Screen readers wait for the whole answer instead of reading each piece. */}
      <div className="stack" aria-busy={!log.finished && !pending.length}>
        <Steps branches={branches} over={Boolean(log.finished)} />
        {log.finished?.output && log.finished.output !== said && <Markdown text={log.finished.output} />}
      </div>
      {pending.map((approval) => (
        <ApprovalCard key={approval.id} approval={approval} />
      ))}
      <StreamNotices {...watched} />
      {!log.finished && !pending.length && !watched.broken && !watched.error && (
        <p className="row muted small">
          <span className="dot pulse" /> {log.progress?.text ?? (log.sequence ? "Working…" : "Queued…")}
        </p>
      )}
    </Exchange>
  );
}

export function PastTurn({ turn, summary }: { turn: Turn; summary?: Run }) {
  const partsOf = (speaker: Speaker) =>
    turn.messages.flatMap((message) => (message.speaker === speaker ? message.parts.map((part) => part.kind) : []));
  const textsOf = (speaker: Speaker) => partsOf(speaker).flatMap((part) => (part.case === "text" ? [part.value] : []));
  const answers = textsOf(Speaker.ASSISTANT);
  // Only the whole run holds the cited passages.
  const cites = answers.some((text) => CITATION.test(text));
  const { data: whole } = useRpc(OrchestratorService.method.getRun, cites ? { id: turn.runId } : null, {
    staleTime: "static",
  });
  return (
    <Exchange
      runId={turn.runId}
      run={whole ?? summary}
      question={textsOf(Speaker.USER).join("\n")}
      files={partsOf(Speaker.USER).flatMap((part) => (part.case === "attachment" ? [part.value.name] : []))}
      answer={answers.at(-1) ?? ""}
    >
      {turn.messages.map(
        (message, position) =>
          message.speaker === Speaker.ASSISTANT &&
          message.parts.map(({ kind }, index) => {
            if (kind.case === "text") return <Markdown key={index} text={kind.value} />;
            if (kind.case !== "toolCall") return null;
            const results = turn.messages[position + 1]?.parts.flatMap((part) =>
              part.kind.case === "toolResult" ? [part.kind.value] : [],
            );
            const result = results?.find(({ callId }) => callId === kind.value.id);
            const { tool: name, argumentsJson: input } = kind.value;
            return <ToolCall key={index} call={{ name, input, text: result?.result ?? "", failed: result?.isError }} />;
          }),
      )}
    </Exchange>
  );
}
