import { Plus } from "lucide-react";
import { MemoryService } from "@proto/memory_pb";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { RunPurpose } from "@proto/run_pb";
import { usePages, useRpc } from "@/api/queries";
import { useMe } from "@/api/session";
import { href } from "@/lib/route";
import { isOver } from "@/run/parts";
import { Loaded } from "@/ui/states";

export function Conversations({ current, onPick }: { current: string; onPick: () => void }) {
  const stored = usePages(MemoryService.method.listConversations, {}, (page) => page.conversations);
  // A conversation is stored only when its first run ends. Until then that run stands for it.
  const { data: recent } = useRpc(OrchestratorService.method.listRuns, {
    user: useMe().user,
    purpose: RunPurpose.ORDINARY,
    pageSize: 20,
  });
  const unfinished = recent?.runs.filter((run) => !isOver(run)) ?? [];
  return (
    <nav className="conversations" aria-label="Conversations">
      <a className="button" href={href("chat")} onClick={onPick}>
        <Plus /> New chat
      </a>
      <Loaded query={stored}>
        {(conversations) => {
          const titles = new Map(unfinished.map((run) => [run.conversationId, run.input]));
          for (const { id, title } of conversations) titles.set(id, title);
          if (!titles.size) return <p className="muted small">Your conversations will appear here.</p>;
          return [...titles].map(([id, title]) => (
            <a
              key={id}
              className="nav-link"
              href={href("chat", id)}
              aria-current={id === current && "page"}
              onClick={onPick}
            >
              <span className="clip grow">{title || "Untitled"}</span>
              {unfinished.some((run) => run.conversationId === id) && (
                <span className="dot" role="img" aria-label="unfinished" />
              )}
            </a>
          ));
        }}
      </Loaded>
    </nav>
  );
}
