import { ShieldQuestionMark, TriangleAlert } from "lucide-react";
import { Decision, type Approval } from "@proto/run_pb";
import { useIsAdmin, useMe } from "@/api/session";
import { href } from "@/lib/route";
import { Code, Exact } from "@/ui/Exact";
import { Badge, Facts, Fold, When, type Tone } from "@/ui/layout";
import { Background } from "./Background";
import { Decide, isUnknownOutcome } from "./Decide";
import { LateNotice } from "./late";
import { CLOSINGS } from "./log";

const OUTCOMES: Record<Decision, [Tone, string]> = {
  [Decision.UNSPECIFIED]: ["warn", "Waiting"],
  [Decision.APPROVE]: ["good", "Approved"],
  [Decision.REJECT]: ["bad", "Rejected"],
  [Decision.SKIP]: ["plain", "Skipped"],
  [Decision.ALREADY_DONE]: ["good", "Already done"],
};

function outcomeOf({ decision, decidedBy, closedAs, editedArgumentsJson }: Approval): [Tone, string] {
  if (CLOSINGS[closedAs]) return ["plain", CLOSINGS[closedAs]];
  const [tone, text] = OUTCOMES[decision];
  return [tone, `${editedArgumentsJson ? "Edited and approved" : text}${decidedBy && ` by ${decidedBy}`}`];
}

export function Outcome({ approval }: { approval: Approval }) {
  const [tone, text] = outcomeOf(approval);
  return <Badge tone={tone}>{text}</Badge>;
}

/** `standalone` adds whose run it is and what led to the call, for a card shown away from that run. */
export function ApprovalCard({ approval, standalone }: { approval: Approval; standalone?: boolean }) {
  const unknown = isUnknownOutcome(approval);
  const pending = !approval.decision;
  const own = useMe().user === approval.user;
  const mayOpenRun = useIsAdmin() || own;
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
      <LateNotice id={approval.id} outcome={pending ? "" : `${outcomeOf(approval)[1]}.`} />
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
      {approval.editedArgumentsJson && (
        <>
          <p className="strong">Approved with these arguments instead:</p>
          <Code text={approval.editedArgumentsJson} whole />
        </>
      )}
      <Facts
        of={{
          Address: approval.address && (
            <code>
              <Exact text={approval.address} />
            </code>
          ),
          Run: standalone && mayOpenRun && <a href={href("runs", approval.runId)}>Open run</a>,
          Owner: standalone && approval.user,
          Agent: unknown && approval.agent,
          Asked: standalone && <When time={approval.createTime} />,
          Expires: pending && approval.expireTime && <When time={approval.expireTime} />,
          "Idempotency key": unknown && approval.idempotencyKey && <code>{approval.idempotencyKey}</code>,
          Decided: !pending && <When time={approval.decideTime} />,
          Note: approval.note,
        }}
      />
      {standalone && (
        <Fold summary="What led to this">
          <Background id={approval.id} />
        </Fold>
      )}
      {pending && <Decide approval={approval} />}
    </article>
  );
}
