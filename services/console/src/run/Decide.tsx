import { Pencil } from "lucide-react";
import { useState } from "react";
import { Role } from "@proto/access_pb";
import { Approver } from "@proto/message_pb";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { ApprovalKind, Decision, type Approval } from "@proto/run_pb";
import { useAction } from "@/api/queries";
import { useMe } from "@/api/session";
import { call } from "@/api/transport";
import { randomId } from "@/lib/browser";
import { Button } from "@/ui/buttons";
import { Code } from "@/ui/Exact";
import { TextArea } from "@/ui/fields";
import { parseSchema, SchemaFields } from "@/ui/SchemaFields";
import { Notice, Problem } from "@/ui/states";
import { noteIfLate } from "./late";
import { useSteady } from "./useSteady";

export const isUnknownOutcome = (approval: Approval) => approval.kind === ApprovalKind.UNKNOWN_OUTCOME;

export function Decide({ approval }: { approval: Approval }) {
  const { id, tool, argumentsJson } = approval;
  const me = useMe();
  const [note, setNote] = useState("");
  const [edited, setEdited] = useState<string>();
  const [requestId] = useState(randomId);
  const { ref, steady, isSteady } = useSteady();
  const decide = useAction((decision: Decision) => {
    const argumentsJson = decision === Decision.APPROVE ? edited : "";
    const request = { id, decision, note, argumentsJson, requestId: `${requestId}-${decision}` };
    return noteIfLate(id, call(OrchestratorService.method.decideApproval, request));
  });
  const involved = [approval.user, ...approval.steeredBy].includes(me.user);
  if (approval.approver === Approver.REVIEWER && (involved || ![Role.REVIEWER, Role.ADMIN].includes(me.role))) {
    return <Notice>A reviewer other than the run's owner must decide this, and not one who sent it a message.</Notice>;
  }
  const choice = (decision: Decision, text: string, tone?: "primary") => (
    <Button
      tone={tone}
      busy={decide.isPending && decide.variables === decision}
      disabled={decide.isPending || decide.isSuccess}
      aria-disabled={!steady}
      onClick={() => isSteady() && decide.mutate(decision)}
    >
      {text}
    </Button>
  );
  const unknown = isUnknownOutcome(approval);
  const editing = edited !== undefined;
  return (
    <form className="stack" ref={ref} onSubmit={(event) => event.preventDefault()}>
      {editing && (
        <>
          <SchemaFields
            label="Arguments"
            schema={parseSchema(approval.inputSchemaJson)}
            value={edited}
            onChange={(json) => setEdited(json || "{}")}
          />
          <p>
            <span className="strong">This will be sent instead.</span>{" "}
            <span className="muted">An argument that Runyard fills in, such as the user, cannot be changed.</span>
          </p>
          <Code text={edited} whole />
        </>
      )}
      <TextArea
        label="Note"
        placeholder={unknown ? "If it already happened, the model gets this as the result" : "The model gets this"}
        maxLength={16_000}
        value={note}
        onChange={setNote}
      />
      <div className="row">
        {!unknown && choice(Decision.APPROVE, editing ? "Approve as edited" : "Approve", "primary")}
        {tool && choice(Decision.ALREADY_DONE, "Already done")}
        {unknown && choice(Decision.APPROVE, "Run it again")}
        {choice(Decision.SKIP, "Skip")}
        {choice(Decision.REJECT, "Reject and end run")}
        {tool && !unknown && (
          <Button icon={Pencil} onClick={() => (setEdited(editing ? undefined : argumentsJson), decide.reset())}>
            {editing ? "Undo edits" : "Edit arguments"}
          </Button>
        )}
      </div>
      <Problem error={decide.error} />
    </form>
  );
}
