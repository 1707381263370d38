// The filters of the list of runs, which other pages put in their links to it.
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { RunPurpose, type Rating, type RunState } from "@proto/run_pb";
import { words } from "@/lib/format";
import { href, useParam } from "@/lib/route";

const DAY_MS = 86_400_000;

/** `from` and `to` are UTC days, both included. With them, the list holds the runs that the statistics count. */
export interface RunFilter {
  agent?: string;
  version?: number;
  state?: RunState;
  rating?: Rating;
  /** As a query string. */
  labels?: string;
  trigger?: string;
  reason?: string;
  from?: string;
  to?: string;
}

export const runsHref = (filter: RunFilter) =>
  `${href("runs")}?${new URLSearchParams(Object.entries(filter).flatMap(([name, value]) => (value ? [[name, String(value)]] : [])))}`;

const startOf = (day: string, later = 0) =>
  Date.parse(day) > 0 ? timestampFromMs(Date.parse(day) + later) : undefined;

/** The request's fields, and a chip for each filter that is set. */
export function useLinkedFilters() {
  const [trigger, setTrigger] = useParam("trigger");
  const [reason, setReason] = useParam("reason");
  const [from, setFrom] = useParam("from");
  const [to, setTo] = useParam("to");
  const [labelsParam, setLabels] = useParam("labels");
  const labels = Object.fromEntries(new URLSearchParams(labelsParam));
  const pairs = Object.entries(labels);
  const chips = [
    ...[
      { value: trigger, text: `Trigger ${trigger}`, set: setTrigger },
      { value: reason, text: words(reason), set: setReason },
      { value: from, text: `Ended from ${from}`, set: setFrom },
      { value: to, text: `Ended by ${to}`, set: setTo },
    ].flatMap(({ value, text, set }) => (value ? [{ text, remove: () => set("") }] : [])),
    ...pairs.map(([key, value], index) => ({
      text: `${key}=${value}`,
      remove: () => setLabels(String(new URLSearchParams(pairs.toSpliced(index, 1)))),
    })),
  ];
  const addLabel = (key: string, value: string) => setLabels(String(new URLSearchParams({ ...labels, [key]: value })));
  const purpose = from || to ? RunPurpose.ORDINARY : RunPurpose.UNSPECIFIED;
  const fields = { trigger, reason, labels, since: startOf(from), until: startOf(to, DAY_MS), purpose };
  return { chips, addLabel, fields };
}
