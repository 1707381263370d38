import { Upload as UploadIcon } from "lucide-react";
import { useState } from "react";
import { RetrievalService } from "@proto/retrieval_pb";
import { useCollectionNames } from "@/api/names";
import { useAction } from "@/api/queries";
import { call, explain } from "@/api/transport";
import { readBytes } from "@/lib/browser";
import { plural } from "@/lib/format";
import { TextField } from "@/ui/fields";
import { Badge, Card, type Tone } from "@/ui/layout";

type Result = { tone: Tone; status: string; detail?: string };

async function ingest(file: File, collection: string, user: string): Promise<Result> {
  try {
    const request = { header: { collection, user, name: file.name }, data: await readBytes(file) };
    const { document, changed, notices } = await call(RetrievalService.method.ingestDocument, request);
    const detail = [plural(document?.chunks ?? 0, "passage"), ...notices].join(" · ");
    return changed ? { tone: "good", status: "Added", detail } : { tone: "plain", status: "Unchanged", detail };
  } catch (error) {
    return { tone: "bad", status: "Refused", detail: explain(error) };
  }
}

/** One refused file does not stop the rest. */
export function Upload({ user, collection }: { user: string; collection?: string }) {
  const [typed, setTyped] = useState("");
  const names = useCollectionNames();
  const [results, setResults] = useState<[string, Result][]>([]);
  const upload = useAction(async (files: File[]) => {
    setResults(files.map((file) => [file.name, { tone: "info", status: "Uploading" }]));
    for (const [index, file] of files.entries()) {
      const result = await ingest(file, collection ?? (typed.trim() || "documents"), user);
      setResults((earlier) => earlier.with(index, [file.name, result]));
    }
  });
  return (
    <Card title="Add documents">
      {!collection && (
        <TextField label="Collection" placeholder="documents" suggest={names} value={typed} onChange={setTyped} />
      )}
      <label className="dropzone">
        <UploadIcon />
        <span className="strong">Drop files here, or choose them</span>
        <span className="muted small">
          PDF, DOCX, HTML, Markdown, CSV or text. A file of the same name is replaced.
        </span>
        <input
          type="file"
          multiple
          disabled={upload.isPending}
          onChange={({ target }) => {
            upload.mutate([...(target.files ?? [])]);
            target.value = "";
          }}
        />
      </label>
      <div className="stack" role="status">
        {results.map(([name, { tone, status, detail }], index) => (
          <p key={index}>
            <Badge tone={tone}>{status}</Badge> {name}{" "}
            <span className="muted small">{detail?.replace(`${name}: `, "")}</span>
          </p>
        ))}
      </div>
    </Card>
  );
}
