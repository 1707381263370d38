// The API speaks to programs. This puts its refusals in the words of the screen.
import { Code, ConnectError } from "@connectrpc/connect";
import { BadRequestSchema, ErrorInfoSchema } from "@/gen/google/rpc/details_pb";
import { words } from "@/lib/format";

const BY_REASON: Record<string, string> = {
  STALE_ETAG:
    "Someone else changed this since you opened it, so yours was not saved. Copy what you need and start again.",
  RUN_ENDED: "The run ended before this reached it.",
};

const LABELS: Record<string, string> = {
  timezone: "Time zone",
  new_name: "Name",
  model: "Models",
  access: "Who may run it",
  data_json: "Data",
  checks: "Conditions",
  judge_model: "Judge’s model",
  percent: "Share",
  max_steps: "Model steps",
};

// Advice that only a program or a terminal can follow.
const COMMANDS = /; [^;]*(?:\bset (?:force|allow_secrets)\b|`runyard | --[a-z])[^;]*/g;
const ENUM_VALUE = /\b(?:DECISION|RUN_STATE|ROLE|APPROVER|EFFECT|WAIT_KIND)_([A-Z_]+)\b/g;

export const reasonOf = (error: unknown) => ConnectError.from(error).findDetails(ErrorInfoSchema)[0]?.reason ?? "";

export const violationsOf = (error: unknown) =>
  ConnectError.from(error)
    .findDetails(BadRequestSchema)
    .flatMap((details) => details.fieldViolations);

/** `triggers[0].schedule.cron` is the control "Cron", and `graph.nodes[1].input` is "Input of node 2". */
export function labelOf(path: string) {
  const name = path
    .replace(/\[\d+\]$/, "")
    .split(".")
    .at(-1)!;
  const row = /\b(node|edge|example)s\[(\d+)\]\./.exec(path);
  const label = LABELS[name] ?? words(name.replace(/_json$/, ""));
  return row ? `${label} of ${row[1]} ${Number(row[2]) + 1}` : label;
}

export function plainly(message: string) {
  return message
    .replace(COMMANDS, "")
    .replace(ENUM_VALUE, (_, name: string) => words(name).toLowerCase())
    .replace(/\$(?:\.(?=\w)|: )/g, "");
}

export function explain(error: unknown) {
  const { cause, rawMessage, code } = ConnectError.from(error);
  if (cause instanceof TypeError) return "Runyard cannot be reached. Check your connection and try again.";
  const byField = violationsOf(error).map(({ field, description }) => `${labelOf(field)}: ${plainly(description)}`);
  return BY_REASON[reasonOf(error)] ?? (byField.join("\n") || plainly(rawMessage) || Code[code]);
}
