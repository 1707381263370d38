import { Upload as UploadIcon } from "lucide-react";
import { useState } from "react";
import { useCollectionNames } from "@/api/names";
import { Button } from "@/ui/buttons";
import { Ask } from "@/ui/dialogs";
import { TextField } from "@/ui/fields";
import { Badge, Card, type Tone } from "@/ui/layout";
import { Notice } from "@/ui/states";
import { useUploads, type Upload as Item } from "./useUploads";

const TONES: Record<Item["status"], Tone> = {
  Queued: "plain",
  Uploading: "info",
  Added: "good",
  Replaced: "good",
  Unchanged: "plain",
  Refused: "bad",
  "Not sent": "bad",
  Interrupted: "warn",
};

/** The picker takes any file, since the server knows what it can read and says why it cannot. */
export function Upload({ user, collection }: { user: string; collection?: string }) {
  const [typed, setTyped] = useState("");
  const names = useCollectionNames();
  const { uploads, add, send, clear } = useUploads();
  return (
    <Card title="Add documents" actions={uploads.length > 0 && <Button onClick={clear}>Clear list</Button>}>
      {!collection && (
        <TextField label="Collection" placeholder="documents" suggest={names} value={typed} onChange={setTyped} />
      )}
      <label className="dropzone">
        <UploadIcon />
        <span className="strong">Drop files here, or choose them</span>
        <span className="muted small">
          PDF, Word, Excel, PowerPoint, email, HTML, Markdown, CSV, JSON, YAML, source code or text. A file of the same
          name is replaced.
        </span>
        <input
          type="file"
          multiple
          onChange={({ target }) => {
            add([...(target.files ?? [])], collection ?? (typed.trim() || "documents"), user);
            target.value = "";
          }}
        />
      </label>
      <div className="stack" role="status">
        {uploads.map((upload) => (
          <div key={upload.id} className="stack">
            <div className="row">
              <p className="grow">
                <Badge tone={TONES[upload.status]}>{upload.status}</Badge> {upload.name}{" "}
                <span className="muted small">{[upload.collection, upload.detail].filter(Boolean).join(" · ")}</span>
              </p>
              {upload.holdsSecret && (
                <Ask
                  label="Add anyway"
                  title={`Add ${upload.name} with its secrets`}
                  verb="Add anyway"
                  danger
                  act={async () => send(upload, true)}
                >
                  <p>Its keys and passwords will reach models, and anyone who can search {upload.collection}.</p>
                </Ask>
              )}
            </div>
            {upload.notices?.map((notice) => (
              <Notice key={notice} tone="warn">
                {notice}
              </Notice>
            ))}
          </div>
        ))}
      </div>
    </Card>
  );
}
