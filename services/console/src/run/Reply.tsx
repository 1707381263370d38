// The form that answers a wait other than an approval.
import { useMemo, useState } from "react";
import { WaitKind } from "@proto/message_pb";
import { OrchestratorService } from "@proto/orchestrator_pb";
import type { Wait } from "@proto/run_pb";
import { violationsOf } from "@/api/errors";
import { useAction } from "@/api/queries";
import { call } from "@/api/transport";
import { randomId } from "@/lib/browser";
import { ConnectButton } from "@/pages/Connections";
import { Button } from "@/ui/buttons";
import { TextField } from "@/ui/fields";
import { choicesOf, defaultOf, parseSchema, SchemaFields, type Schema } from "@/ui/SchemaFields";
import { Problem } from "@/ui/states";
import { noteIfLate } from "./late";
import { useSteady } from "./useSteady";

const { answerWait, sendEvent } = OrchestratorService.method;

const WORDING: Partial<Record<WaitKind, { label: string; send: string; refuse?: string }>> = {
  [WaitKind.CALLER_TOOL]: { label: "Result", send: "Send result", refuse: "It failed" },
  [WaitKind.EVENT]: { label: "Data", send: "Send event" },
  [WaitKind.SIGN_IN]: { label: "Token", send: "Use token", refuse: "Decline" },
};
const QUESTION = { label: "Your answer", send: "Answer", refuse: "Decline" };

/** The refusals that concern one member of the answer, and so are shown at its control. */
function problemsByMember(error: unknown, { properties = {} }: Schema) {
  const pairs = violationsOf(error).map(
    ({ field, description }) => [/^answer_json\.(\w+)/.exec(field)?.[1] ?? "", description] as const,
  );
  return Object.fromEntries(pairs.filter(([name]) => Object.hasOwn(properties, name)));
}

function Options({
  choices,
  name,
  onChange,
}: {
  choices: [string, string][];
  name: string;
  onChange: (json: string) => void;
}) {
  return (
    <div className="stack" role="radiogroup" aria-label="Options">
      {choices.map(([json, text]) => (
        <label key={json} className="check">
          <input type="radio" name={name} required onChange={() => onChange(json)} />
          {text}
        </label>
      ))}
    </div>
  );
}

export function Reply({ wait }: { wait: Wait }) {
  const { id, kind, runId, name, url } = wait;
  const { label, send, refuse } = WORDING[kind] ?? QUESTION;
  const schema = useMemo(() => parseSchema(wait.schemaJson), [wait.schemaJson]);
  const [json, setJson] = useState(() => defaultOf(schema));
  const requestId = useMemo(randomId, [json]);
  const { ref, steady, isSteady } = useSteady();
  const reply = useAction(async (isError: boolean) => {
    if (kind === WaitKind.EVENT) return call(sendEvent, { runId, name, dataJson: json, requestId });
    // Only a tool's failure comes with what was typed. A declined form or token goes nowhere.
    const answerJson = isError && kind !== WaitKind.CALLER_TOOL ? "" : json;
    return noteIfLate(id, call(answerWait, { id, answerJson, isError, requestId: `${requestId}-${isError}` }));
  });
  const problems = problemsByMember(reply.error, schema);
  const shownAtControls = Object.keys(problems).length;
  const choices = choicesOf(schema);
  const button = { disabled: reply.isPending || reply.isSuccess, "aria-disabled": !steady };

  function controls() {
    if (kind === WaitKind.SIGN_IN) {
      return (
        <TextField
          label={label}
          type="password"
          required
          hint="It is sealed, and never shown again."
          onChange={(token) => setJson(JSON.stringify(token.trim()))}
        />
      );
    }
    if (choices) return <Options choices={choices} name={id} onChange={setJson} />;
    return (
      <SchemaFields
        {...{ label, schema, problems }}
        required={kind !== WaitKind.EVENT}
        value={json}
        onChange={setJson}
      />
    );
  }

  const byLink = kind === WaitKind.SIGN_IN && url;
  return (
    <form
      className="stack"
      ref={ref}
      onSubmit={(event) => {
        event.preventDefault();
        if (isSteady()) reply.mutate(false);
      }}
    >
      {!byLink && /^https?:\/\//i.test(url) && (
        <p>
          <a href={url} target="_blank" rel="noopener noreferrer">
            Open the link
          </a>{" "}
          <span className="muted">at {URL.canParse(url) && new URL(url).host}</span>
        </p>
      )}
      {!byLink && controls()}
      <div className="row">
        {byLink ? (
          <ConnectButton credential={name} primary />
        ) : (
          <Button type="submit" tone="primary" {...button}>
            {send}
          </Button>
        )}
        {refuse && (
          <Button {...button} onClick={() => isSteady() && reply.mutate(true)}>
            {refuse}
          </Button>
        )}
      </div>
      {(!shownAtControls || shownAtControls < violationsOf(reply.error).length) && <Problem error={reply.error} />}
    </form>
  );
}
