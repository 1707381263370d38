import { Code } from "@connectrpc/connect";
import { useQuery } from "@tanstack/react-query";
import { PanelLeft, Pencil, Sparkles, Trash2 } from "lucide-react";
import { useEffect, useMemo, useRef, useState, type ReactNode } from "react";
import { MemoryService } from "@proto/memory_pb";

import { OrchestratorService } from "@proto/orchestrator_pb";
import type { Run } from "@proto/run_pb";
import { allPages } from "@/api/queries";
import { call, hasCode } from "@/api/transport";
import { randomId } from "@/lib/browser";
import { href, navigate, replace, useRoute } from "@/lib/route";
import { isOver } from "@/run/parts";
import { OPEN_CARD } from "@/run/useSteady";
import { IconButton } from "@/ui/buttons";
import { Ask } from "@/ui/dialogs";
import { TextField } from "@/ui/fields";
import { Empty, Loading, Problem } from "@/ui/states";
import { Composer } from "./Composer";
import { Conversations } from "./Conversations";
import { LiveTurn, PastTurn } from "./turns";

/** Runs are read before turns: a run that ends in between is then in one or the other. */
async function readConversation(id: string) {
  const { runs } = await call(OrchestratorService.method.listRuns, { conversationId: id, pageSize: 100 });
  const pages = await allPages(MemoryService.method.getConversation, { id }).catch((error: unknown) => {
    if (hasCode(error, Code.NotFound)) return [];
    throw error;
  });
  const turns = pages.flatMap((page) => page.turns);
  const stored = new Set(turns.map((turn) => turn.runId));
  const open = runs.filter((run) => !stored.has(run.id) && !isOver(run)).reverse();
  return { title: pages[0]?.conversation?.title, turns, runs, open };
}

/** Follows the end of its content as that grows, unless the reader has scrolled up or has a card to decide. */
function Transcript({ children }: { children: ReactNode }) {
  const frame = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const element = frame.current!;
    let height = 0;
    let deciding = false;
    const observer = new ResizeObserver(() => {
      if (!deciding && height - element.scrollTop - element.clientHeight < 80) element.scrollTop = element.scrollHeight;
      height = element.scrollHeight;
      deciding = Boolean(element.querySelector(OPEN_CARD) && element.matches(":hover, :focus-within"));
    });
    observer.observe(element.firstElementChild!);
    return () => observer.disconnect();
  }, []);
  return (
    <div className="transcript" ref={frame} role="log" aria-label="Messages" tabIndex={0}>
      <div className="stack wide">{children}</div>
    </div>
  );
}

function Thread({ id, isNew, menu }: { id: string; isNew: boolean; menu: ReactNode }) {
  const query = useQuery({
    queryKey: ["conversation", id],
    queryFn: () => readConversation(id),
    enabled: !isNew,
    gcTime: 0,
  });
  const { title, turns = [], runs = [], open = [] } = query.data ?? {};
  // A run that has been watched here stays as it was drawn, also after it becomes a stored turn.
  const [watched, setWatched] = useState<{ run: Run; files: string[] }[]>([]);
  const isWatched = (runId: string) => watched.some(({ run }) => run.id === runId);
  const unseen = open.filter((run) => !isWatched(run.id));
  if (unseen.length) setWatched([...watched, ...unseen.map((run) => ({ run, files: [] }))]);

  const latest = (run: Run) => runs.find(({ id }) => id === run.id) ?? run;
  const active = watched.map(({ run }) => latest(run)).find((run) => !isOver(run));
  const order = [...new Set([...turns.map((turn) => turn.runId), ...watched.map(({ run }) => run.id)])];

  async function remove() {
    await call(MemoryService.method.deleteConversation, { id });
    const unfinished = watched.map(({ run }) => latest(run)).filter((run) => !isOver(run));
    // Newest first, so that none starts as the one before it ends.
    for (const run of unfinished.reverse()) await call(OrchestratorService.method.cancelRun, { id: run.id });
    navigate("chat");
  }

  function onStarted(run: Run, files: string[]) {
    setWatched((earlier) => [...earlier.filter((other) => other.run.id !== run.id), { run, files }]);
    if (isNew) replace(href("chat", id));
  }

  return (
    <div className="thread">
      <title>{`${title ?? "Chat"} · Runyard`}</title>
      <div className="thread-head">
        {menu}
        <h1 className="grow clip">{title ?? (watched[0]?.run.input || "New chat")}</h1>
        {title !== undefined && (
          <Ask
            icon={Pencil}
            title="Rename conversation"
            verb="Rename"
            act={(field) => call(MemoryService.method.renameConversation, { id, title: field("title") })}
          >
            <TextField label="Title" name="title" required maxLength={256} defaultValue={title} />
          </Ask>
        )}
        {order.length > 0 && (
          <Ask icon={Trash2} title="Delete conversation" verb="Delete" danger act={remove}>
            <p>Its messages are deleted for good. Its runs stay under Runs.</p>
            {active && <p>The run that has not finished is stopped.</p>}
          </Ask>
        )}
      </div>
      <Transcript>
        {order.map((runId) => {
          const live = watched.find(({ run }) => run.id === runId);
          const summary = runs.find((run) => run.id === runId);
          if (live)
            return (
              <LiveTurn
                key={runId}
                {...live}
                summary={summary}
                enabled={runId === active?.id || isOver(latest(live.run))}
              />
            );
          const turn = turns.find((stored) => stored.runId === runId)!;
          return <PastTurn key={runId} turn={turn} summary={summary} />;
        })}
        <Problem error={query.error} retry={() => query.refetch()} />
        {!order.length && query.isLoading && <Loading />}
        {!order.length && (isNew || query.isSuccess) && (
          <Empty icon={Sparkles} title="What should an agent do?">
            You see each step as it happens, and it asks before a tool changes anything.
          </Empty>
        )}
      </Transcript>
      <Composer conversationId={id} isNew={isNew} lastAgent={runs[0]?.agent} active={active} onStarted={onStarted} />
    </div>
  );
}

export function Chat() {
  const named = useRoute().path[1];
  const id = useMemo(() => named || randomId(), [named]);
  const [listOpen, setListOpen] = useState(false);
  const menu = (
    <IconButton
      icon={PanelLeft}
      label="Conversations"
      aria-expanded={listOpen}
      onClick={() => setListOpen(!listOpen)}
    />
  );
  return (
    <div className="chat" data-list-open={listOpen}>
      <Conversations current={id} onPick={() => setListOpen(false)} />
      <Thread key={id} id={id} isNew={!named} menu={menu} />
    </div>
  );
}
