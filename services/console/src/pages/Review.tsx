import { useQuery } from "@tanstack/react-query";
import { History, ShieldCheck } from "lucide-react";
import { useState } from "react";
import { OrchestratorService } from "@proto/orchestrator_pb";
import type { Approval } from "@proto/run_pb";
import { allPages, POLL, usePages } from "@/api/queries";
import { useParam } from "@/lib/route";

import { ApprovalCard, isUnknownOutcome } from "@/run/ApprovalCard";
import { Button } from "@/ui/buttons";
import { Badge, Page, Tabs } from "@/ui/layout";
import { Empty, Loaded } from "@/ui/states";

const { listApprovals } = OrchestratorService.method;
const BATCH = 25;

function Group({ title, about, approvals }: { title: string; about: string; approvals: Approval[] }) {
  const [shown, setShown] = useState(BATCH);
  if (!approvals.length) return null;
  return (
    <section className="stack" aria-label={title}>
      <div>
        <h2>
          {title} <Badge>{approvals.length}</Badge>
        </h2>
        <p className="muted">{about}</p>
      </div>
      {approvals.slice(0, shown).map((approval) => (
        <ApprovalCard key={approval.id} approval={approval} standalone />
      ))}
      {approvals.length > shown && <Button onClick={() => setShown(shown + BATCH)}>Show more</Button>}
    </section>
  );
}

/** The whole queue, so that no unknown outcome hides on a later page. Oldest first: arrivals push nothing down. */
async function readQueue() {
  return (await allPages(listApprovals, { pendingOnly: true })).flatMap((page) => page.approvals).reverse();
}

function Queue() {
  const query = useQuery({
    queryKey: ["queue"],
    queryFn: readQueue,
    // A longer queue is read less often.
    refetchInterval: ({ state }) => POLL.refetchInterval + 20 * (state.data?.length ?? 0),
  });
  return (
    <Loaded
      query={query}
      empty={
        <Empty icon={ShieldCheck} title="Nothing waits for you">
          A call that needs a decision will appear here.
        </Empty>
      }
    >
      {(approvals) => (
        <>
          <Group
            title="Unknown outcomes"
            about="These calls went out, and nobody knows whether they took effect."
            approvals={approvals.filter(isUnknownOutcome)}
          />
          <Group
            title="Before the call"
            about="Nothing has been sent yet."
            approvals={approvals.filter((approval) => !isUnknownOutcome(approval))}
          />
        </>
      )}
    </Loaded>
  );
}

function Decided() {
  const query = usePages(listApprovals, {}, (page) => page.approvals.filter((approval) => approval.decision));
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
