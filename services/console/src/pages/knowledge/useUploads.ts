// Uploads go on while another page is shown, and what became of each outlives a reload.
import { RetrievalService } from "@proto/retrieval_pb";
import { explain, plainly, reasonOf } from "@/api/errors";
import { refresh } from "@/api/queries";
import { useOwn } from "@/api/session";
import { call, isTransient } from "@/api/transport";
import { randomId, readBytes } from "@/lib/browser";
import { plural } from "@/lib/format";

export interface Upload {
  id: string;
  name: string;
  collection: string;
  user: string;
  status: "Queued" | "Uploading" | "Added" | "Replaced" | "Unchanged" | "Refused" | "Not sent" | "Interrupted";
  detail?: string;
  notices?: string[];
  holdsSecret?: boolean;
}

const NONE: Upload[] = [];
const NOT_SENT = { status: "Not sent", detail: "Choose it again." } as const;
const CUT_OFF = "It may or may not have gone in. Choosing it again is safe.";

// A reload loses these, which is how an upload is known to have been cut off.
const files = new Map<string, File>();
let queue = Promise.resolve();
let unfinished = 0;
// After a broken connection, the rest of the queue is not tried, so that its fate is certain.
let broken = false;
addEventListener("beforeunload", (event) => unfinished && event.preventDefault());

const isUnfinished = ({ status }: Upload) => status === "Queued" || status === "Uploading";

function truly(upload: Upload): Upload {
  if (files.has(upload.id)) return upload;
  if (upload.status === "Queued") return { ...upload, ...NOT_SENT };
  if (upload.status === "Uploading") return { ...upload, status: "Interrupted", detail: CUT_OFF };
  return { ...upload, holdsSecret: false };
}

async function ingest({ id, name, collection, user }: Upload, allowSecrets: boolean): Promise<Partial<Upload>> {
  try {
    const request = { header: { collection, user, name, allowSecrets }, data: await readBytes(files.get(id)!) };
    const { document, changed, replaced, notices } = await call(RetrievalService.method.ingestDocument, request);
    const status = replaced ? "Replaced" : changed ? "Added" : "Unchanged";
    return { status, detail: plural(document?.chunks ?? 0, "passage"), notices: notices.map(plainly) };
  } catch (error) {
    const reason = reasonOf(error);
    const detail = explain(error).replace(`${name}: `, "");
    if (!reason && isTransient(error)) return { status: "Interrupted", detail: `${detail} ${CUT_OFF}` };
    return { status: "Refused", detail, holdsSecret: reason === "SECRET_FOUND" };
  }
}

/** One refused file does not stop the rest. */
export function useUploads() {
  const [kept, setKept] = useOwn(sessionStorage, "uploads", NONE);

  function send(upload: Upload, allowSecrets = false) {
    const update = (change: Partial<Upload>) =>
      setKept((all) => all.map((each) => (each.id === upload.id ? { ...each, ...change } : each)));
    update({ status: "Queued", detail: "", holdsSecret: false });
    unfinished++;
    queue = queue.then(async () => {
      if (!broken) update({ status: "Uploading" });
      const end = broken ? NOT_SENT : await ingest(upload, allowSecrets);
      update(end);
      broken = --unfinished > 0 && (broken || end.status === "Interrupted");
      if (!unfinished) void refresh();
    });
  }

  function add(chosen: File[], collection: string, user: string) {
    for (const file of chosen) {
      const upload: Upload = { id: randomId(), name: file.name, collection, user, status: "Queued" };
      files.set(upload.id, file);
      setKept((all) => [...all, upload]);
      send(upload);
    }
  }

  const clear = () => setKept((all) => all.map(truly).filter(isUnfinished));
  return { uploads: kept.map(truly), add, send, clear };
}
