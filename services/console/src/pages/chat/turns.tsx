// One exchange, drawn from its run's events. Stored messages serve where they say all, or the run is gone.
import { Paperclip } from "lucide-react";
import { useMemo, type ReactNode } from "react";
import type { Turn } from "@proto/memory_pb";
import { Speaker } from "@proto/message_pb";
import { OrchestratorService } from "@proto/orchestrator_pb";
import type { Run } from "@proto/run_pb";
import { useRpc } from "@/api/queries";
import { cost, duration, plural, tokens } from "@/lib/format";
import { href } from "@/lib/route";
import { EMPTY_LOG, fold, isOpen, tree, type RunLog } from "@/run/log";
import { Artifacts, Ending, isOver, StreamNotices, ToolCall } from "@/run/parts";
import { Rate } from "@/run/Rate";
import { useRunLog } from "@/run/useRunLog";
import { OpenCards } from "@/run/WaitCard";
import { Answer } from "@/ui/Answer";
import { CopyButton } from "@/ui/buttons";
import { CITATION, Citations } from "@/ui/Citations";
import { Sources } from "@/ui/Passage";
import { Loading } from "@/ui/states";
import { Steps } from "./Steps";

interface ExchangeProps {
  runId: string;
  run?: Run;
  /** The run as last listed, which alone has its rating. */
  summary?: Run;
  question: string;
  files: string[];
  answer: string;
  children: ReactNode;
}

const NO_CITATIONS: Run["citations"] = [];

function Exchange({ runId, run, summary, question, files, answer, children }: ExchangeProps) {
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
            [
              run.agent,
              duration(run.activeTime),
              plural(tokens(run.usage), "token"),
              run.usage?.unpriced ? `cost ${cost(run.usage).toLowerCase()}` : cost(run.usage),
            ].join(" · ")}
          <a href={href("runs", runId)}>View run</a>
          {run && over && <Rate id={runId} stored={summary} />}
        </div>
      </div>
    </>
  );
}

function Story({ log, owner }: { log: RunLog; owner: string }) {
  const branches = tree(log);
  const said = branches.findLast(({ step }) => step.kind === "model" && !step.aside)?.step.text;
  return (
    <>
      <Steps branches={branches} over={Boolean(log.finished)} owner={owner} />
      {log.finished?.output && log.finished.output !== said && <Answer text={log.finished.output} />}
    </>
  );
}

export function LiveTurn({
  run: listed,
  summary,
  files,
  enabled,
}: {
  run: Run;
  summary?: Run;
  files: string[];
  enabled: boolean;
}) {
  const watched = useRunLog(listed.id, enabled);
  const { log } = watched;
  // A listed run's input is cut short.
  const { data: whole } = useRpc(OrchestratorService.method.getRun, log.finished ? null : { id: listed.id });
  const run = log.finished ?? whole ?? listed;
  const working = !log.finished && ![...log.steps.values()].some(isOpen);
  return (
    <Exchange runId={run.id} run={run} summary={summary} question={run.input} files={files} answer={run.output}>
      {/* Screen readers wait for the whole answer instead of reading each piece. */}
      <div className="stack" aria-busy={working}>
        <Story log={log} owner={run.user} />
      </div>
      <OpenCards log={log} owner={run.user} />
      <StreamNotices {...watched} />
      {working && !watched.broken && !watched.error && (
        <p className="row muted small">
          <span className="dot pulse" /> {log.progress?.text ?? (log.sequence ? "Working…" : "Queued…")}
        </p>
      )}
    </Exchange>
  );
}

function StoredMessages({ turn: { messages, writes } }: { turn: Turn }) {
  return messages.map((message, position) =>
    message.parts.map(({ kind }, index) => {
      if (kind.case === "text" && message.speaker === Speaker.ASSISTANT)
        return <Answer key={index} text={kind.value} />;
      if (kind.case === "text" && position)
        return (
          <div key={index} className="question">
            {kind.value}
          </div>
        );
      if (kind.case !== "toolCall") return null;
      const { id, tool: name, argumentsJson: input } = kind.value;
      const results = messages[position + 1]?.parts.flatMap((part) =>
        part.kind.case === "toolResult" ? [part.kind.value] : [],
      );
      const result = results?.find(({ callId }) => callId === id);
      const remark = writes.some((write) => write.toolCallId === id && write.outcomeUnknown)
        ? "Outcome unknown"
        : undefined;
      return (
        <ToolCall key={index} call={{ name, input, text: result?.result ?? "", failed: result?.isError, remark }} />
      );
    }),
  );
}

export function PastTurn({ turn, summary }: { turn: Turn; summary?: Run }) {
  const [opening = [], ...rest] = turn.messages.map((message) => message.parts.map((part) => part.kind));
  const textsOf = (parts: typeof opening) => parts.flatMap((part) => (part.case === "text" ? [part.value] : []));
  const answers = textsOf(rest.flat());
  // Only the run holds the cited passages, and says what became of each call.
  const eventful =
    turn.writes.length || turn.activity.length > 1 || rest.length !== 1 || answers.some((text) => CITATION.test(text));
  const { data, isLoading } = useRpc(
    OrchestratorService.method.exportRun,
    eventful ? { id: turn.runId, withoutModelRequests: true, withoutAttachments: true } : null,
    {
      staleTime: "static",
    },
  );
  const log = useMemo(() => data?.events.reduce(fold, EMPTY_LOG), [data]);
  return (
    <Exchange
      runId={turn.runId}
      run={data?.run ?? summary}
      summary={summary}
      question={textsOf(opening).join("\n")}
      files={opening.flatMap((part) => (part.case === "attachment" ? [part.value.name] : []))}
      answer={data?.run?.output ?? answers.at(-1) ?? ""}
    >
      {log ? (
        <Story log={log} owner={data?.run?.user ?? ""} />
      ) : isLoading ? (
        <Loading />
      ) : (
        <StoredMessages turn={turn} />
      )}
    </Exchange>
  );
}
