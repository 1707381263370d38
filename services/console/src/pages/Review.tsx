import { useQuery } from "@tanstack/react-query";
import { History, ShieldCheck } from "lucide-react";
import { useEffect, useRef, useState } from "react";
import { OrchestratorService } from "@proto/orchestrator_pb";
import type { Approval } from "@proto/run_pb";
import { allPages, POLL, usePages } from "@/api/queries";
import { useParam } from "@/lib/route";
import { ApprovalCard } from "@/run/ApprovalCard";
import { isUnknownOutcome } from "@/run/Decide";
import { Button } from "@/ui/buttons";
import { Badge, Page, Tabs } from "@/ui/layout";
import { Empty, Loaded, Problem } from "@/ui/states";

const { listApprovals } = OrchestratorService.method;
const BATCH = 25;

const readAll = async (filter: { runId?: string; pendingOnly?: boolean }) =>
  (await allPages(listApprovals, filter)).flatMap((page) => page.approvals);

/** A card keeps its place and its height once it is decided, by anyone, so those below it stay where they are. */
function Place({ approval, waiting }: { approval: Approval; waiting: boolean }) {
  const { id, runId } = approval;
  const decided = useQuery({
    queryKey: ["decided", id],
    queryFn: async () => (await readAll({ runId })).find((each) => each.id === id) ?? approval,
    enabled: !waiting,
    staleTime: "static",
  });
  const place = useRef<HTMLDivElement>(null);
  useEffect(() => {
    if (!waiting) place.current!.style.height = `${place.current!.offsetHeight}px`;
  }, [waiting]);
  return (
    <div ref={place} className="place">
      <Problem error={decided.error} />
      {!decided.error && <ApprovalCard approval={decided.data ?? approval} standalone />}
    </div>
  );
}

interface GroupProps {
  title: string;
  about: string;
  approvals: Approval[];
  waiting: Set<string>;
}

function Group({ title, about, approvals, waiting }: GroupProps) {
  const [shown, setShown] = useState(BATCH);
  if (!approvals.length) return null;
  return (
    <section className="stack" aria-label={title}>
      <div>
        <h2>
          {title} <Badge>{approvals.filter(({ id }) => waiting.has(id)).length}</Badge>
        </h2>
        <p className="muted">{about}</p>
      </div>
      {approvals.slice(0, shown).map((approval) => (
        <Place key={approval.id} approval={approval} waiting={waiting.has(approval.id)} />
      ))}
      {approvals.length > shown && <Button onClick={() => setShown(shown + BATCH)}>Show more</Button>}
    </section>
  );
}

/** While it is on screen, no card leaves, and new ones join at the end. */
function Cards({ queue }: { queue: Approval[] }) {
  const [first] = useState(queue);
  const [later, setLater] = useState<Approval[]>([]);
  const known = new Set([...first, ...later].map(({ id }) => id));
  const arrivals = queue.filter(({ id }) => !known.has(id));
  if (arrivals.length) setLater([...later, ...arrivals]);
  const waiting = new Set(queue.map(({ id }) => id));
  if (!known.size) {
    return (
      <Empty icon={ShieldCheck} title="Nothing waits for you">
        A call that needs a decision will appear here.
      </Empty>
    );
  }
  return (
    <>
      <Group
        title="Unknown outcomes"
        about="These calls went out, and nobody knows whether they took effect."
        approvals={first.filter(isUnknownOutcome)}
        waiting={waiting}
      />
      <Group
        title="Before the call"
        about="Nothing is sent until it is approved."
        approvals={first.filter((approval) => !isUnknownOutcome(approval))}
        waiting={waiting}
      />
      <Group title="Just arrived" about="Since you opened this page." approvals={later} waiting={waiting} />
    </>
  );
}

function Queue() {
  const query = useQuery({
    queryKey: ["queue"],
    // The whole queue, so that no unknown outcome hides on a later page. Oldest first.
    queryFn: async () => (await readAll({ pendingOnly: true })).reverse(),
    // A longer queue is read less often.
    refetchInterval: ({ state }) => POLL.refetchInterval + 20 * (state.data?.length ?? 0),
    gcTime: 0,
  });
  return <Loaded query={query}>{(queue) => <Cards queue={queue} />}</Loaded>;
}

function Decided() {
  const query = usePages(listApprovals, { decidedOnly: true }, (page) => page.approvals);
  return (
    <Loaded query={query} empty={<Empty icon={History} title="No recent decisions" />}>
      {(approvals) => approvals.map((approval) => <ApprovalCard key={approval.id} approval={approval} standalone />)}
    </Loaded>
  );
}

export function Review() {
  const [tab, setTab] = useParam("tab", "waiting");
  return (
    <Page title="Review" about="Calls that wait for a person. The first decision wins.">
      <Tabs label="Approvals" tabs={["waiting", "decided"]} value={tab} onChange={setTab} />
      {tab === "decided" ? <Decided /> : <Queue />}
    </Page>
  );
}
