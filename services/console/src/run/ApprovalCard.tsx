import { ShieldQuestionMark, TriangleAlert } from "lucide-react";
import { useState } from "react";
import { Role } from "@proto/access_pb";
import { Approver } from "@proto/message_pb";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { ApprovalKind, Decision, type Approval } from "@proto/run_pb";
import { useAction } from "@/api/queries";
import { useMe } from "@/api/session";
import { call } from "@/api/transport";
import { randomId } from "@/lib/browser";
import { href } from "@/lib/route";
import { Button } from "@/ui/buttons";
import { Code, Exact } from "@/ui/Exact";
import { TextArea } from "@/ui/fields";
import { Badge, Facts, When, type Tone } from "@/ui/layout";
import { Notice, Problem } from "@/ui/states";

const OUTCOMES: Record<Decision, [Tone, string]> = {
  [Decision.UNSPECIFIED]: ["warn", "Waiting"],
  [Decision.APPROVE]: ["good", "Approved"],
  [Decision.REJECT]: ["bad", "Rejected"],
  [Decision.SKIP]: ["plain", "Skipped"],
  [Decision.ALREADY_DONE]: ["good", "Already done"],
};

export const isUnknownOutcome = (approval: Approval) => approval.kind === ApprovalKind.UNKNOWN_OUTCOME;

export function Outcome({ approval }: { approval: Approval }) {
  const [tone, text] = OUTCOMES[approval.decision];
  return <Badge tone={tone}>{text}</Badge>;
}

function Decide({ approval }: { approval: Approval }) {
  const me = useMe();
  const [note, setNote] = useState("");
  const [requestId] = useState(randomId);
  const decide = useAction((decision: Decision) =>
    call(OrchestratorService.method.decideApproval, {
      id: approval.id,
      decision,
      note,
      requestId: `${requestId}-${decision}`,
    }),
  );
  const reviews = [Role.REVIEWER, Role.ADMIN].includes(me.role) && me.user !== approval.user;
  if (approval.approver === Approver.REVIEWER && !reviews) {
    return <Notice>A reviewer other than the run's owner must decide this.</Notice>;
  }
  const choice = (decision: Decision, text: string, tone?: "primary") => (
    <Button
      tone={tone}
      busy={decide.isPending && decide.variables === decision}
      disabled={decide.isPending || decide.isSuccess}
      // The second click of a double click may land on the next card, which has moved up.
      onClick={(event) => event.detail < 2 && decide.mutate(decision)}
    >
      {text}
    </Button>
  );
  const unknown = isUnknownOutcome(approval);
  return (
    <>
      <TextArea
        label="Note"
        placeholder={
          unknown ? "If it already happened, the model gets this as the result" : "If you skip, the model gets this"
        }
        maxLength={16_000}
        value={note}
        onChange={setNote}
      />
      <Problem error={decide.error} />
      <div className="row">
        {!unknown && choice(Decision.APPROVE, "Approve", "primary")}
        {approval.tool && choice(Decision.ALREADY_DONE, "Already done")}
        {unknown && choice(Decision.APPROVE, "Run it again")}
        {choice(Decision.SKIP, "Skip")}
        {choice(Decision.REJECT, "Reject and end run")}
      </div>
    </>
  );
}

/** `standalone` adds whose run it is, for a card shown away from that run. */
export function ApprovalCard({ approval, standalone }: { approval: Approval; standalone?: boolean }) {
  const unknown = isUnknownOutcome(approval);
  const pending = !approval.decision;
  const title = unknown ? "Outcome unknown" : "Approval";
  return (
    <article
      className="approval stack"
      data-unknown={unknown}
      data-pending={pending}
      aria-label={`${title}: ${approval.tool || "question"}`}
    >
      <div className="approval-head row">
        {unknown ? <TriangleAlert /> : <ShieldQuestionMark />}
        <p className="grow strong">
          {unknown ? "Outcome unknown: " : `${approval.agent} ${approval.tool ? "asks to call " : "asks"}`}
          {approval.tool && <code>{approval.tool}</code>}
          {unknown && " may already have happened"}
        </p>
        <Outcome approval={approval} />
      </div>
      {approval.detail && <p className="prose">{approval.detail}</p>}
      {unknown && pending && (
        <p className="strong">Check the other system first. Running it again could do it twice.</p>
      )}
      {approval.reason && (
        <blockquote>
          <Exact text={approval.reason} />
        </blockquote>
      )}
      {approval.tool && <Code text={approval.argumentsJson} whole />}
      <Facts
        of={{
          Run: standalone && <a href={href("runs", approval.runId)}>Open run</a>,
          Owner: standalone && approval.user,
          Agent: unknown && approval.agent,
          Asked: standalone && <When time={approval.createTime} />,
          Expires: pending && approval.expireTime && <When time={approval.expireTime} />,
          "Idempotency key": unknown && approval.idempotencyKey && <code>{approval.idempotencyKey}</code>,
          "Decided by": !pending && (approval.decidedBy || "Runyard"),
          Note: approval.note,
        }}
      />
      {pending && <Decide approval={approval} />}
    </article>
  );
}
