import { equals } from "@bufbuild/protobuf";
import { Rocket, Trash2 } from "lucide-react";
import { useRef, useState } from "react";
import { AgentSchema, type Agent } from "@proto/agent_pb";
import { AgentService, type AgentEntry, type AgentVersion } from "@proto/agents_pb";
import { useAction, useRpc } from "@/api/queries";
import { call } from "@/api/transport";
import { useSettled } from "@/lib/browser";
import { navigate } from "@/lib/route";
import { Button } from "@/ui/buttons";
import { Ask, FormDialog } from "@/ui/dialogs";
import { TextArea } from "@/ui/fields";
import { Badge } from "@/ui/layout";
import { Notice, Problem, Warnings } from "@/ui/states";
import { AgentFields } from "./AgentFields";
import { ShareField } from "./Rollout";
import { useEdits } from "./useEdits";

const { deleteDraft, publishAgent, validateAgent } = AgentService.method;

export function Editor({ entry, stored }: { entry: AgentEntry; stored: Agent }) {
  const { name } = entry;
  const { edit, setEdit, save: saveEdits } = useEdits(entry);
  const [published, setPublished] = useState<AgentVersion>();
  const { agent, etag } = edit ?? { agent: stored, etag: entry.etag };
  // The etag of the draft on offer, so that only the draft that was on screen is published.
  const [publishing, setPublishing] = useState("");
  const form = useRef<HTMLFormElement>(null);
  const validation = useRpc(validateAgent, { agent: useSettled(agent) });
  const problems = validation.data?.problems ?? [];

  const justPublished = !edit && !entry.draft ? published : undefined;
  const warnings = (justPublished ?? validation.data)?.warnings ?? [];
  const save = useAction(saveEdits);

  async function publish(field: (name: string) => string) {
    const percent = field("percent") ? Number(field("percent")) : undefined;
    setPublished(await call(publishAgent, { name, notes: field("notes"), percent, etag: publishing }));
  }

  function startPublishing() {
    if (!form.current?.reportValidity()) return;
    if (edit) save.mutate(undefined, { onSuccess: setPublishing });
    else setPublishing(etag);
  }

  return (
    <>
      <form
        id="agent"
        ref={form}
        onSubmit={(event) => {
          event.preventDefault();
          if (edit) save.mutate();
        }}
      >
        <fieldset className="stack wide" disabled={save.isPending}>
          <AgentFields
            agent={agent}
            problems={problems}
            onChange={(changed) => setEdit(equals(AgentSchema, changed, stored) ? undefined : { agent: changed, etag })}
          />
        </fieldset>
      </form>
      <div className="action-bar stack">
        <Problem error={save.error ?? validation.error} />
        {etag !== entry.etag && !save.isPending && (
          <Notice tone="warn">
            Someone else has changed this agent. Copy what you need, then undo your edits to see theirs.
          </Notice>
        )}
        <Warnings of={[...problems, ...warnings]} />
        {justPublished?.unchanged && (
          <Notice>The draft was the same as version {stored.version}, so no new one was made.</Notice>
        )}
        <div className="row">
          <p className="grow muted" role="status">
            {edit ? "Unsaved edits" : entry.draft ? "Draft saved" : `Published as version ${stored.version}`}{" "}
            {validation.isSuccess && !problems.length && <Badge tone="good">Valid</Badge>}
          </p>
          {edit && <Button onClick={() => (setEdit(), save.reset())}>Undo edits</Button>}
          {!edit && entry.draft && (
            <Ask
              icon={Trash2}
              label="Delete draft"
              title="Delete the draft"
              verb="Delete"
              danger
              act={() => call(deleteDraft, { name, etag }).then(() => entry.published || navigate("agents"))}
            >
              <p>Published versions stay as they are.</p>
            </Ask>
          )}
          <Button type="submit" form="agent" busy={save.isPending} disabled={!edit}>
            Save draft
          </Button>
          <Button
            tone="primary"
            icon={Rocket}
            disabled={save.isPending || (!edit && !entry.draft)}
            onClick={startPublishing}
          >
            Publish
          </Button>
        </div>
      </div>
      {publishing && (
        <FormDialog title={`Publish ${name}`} verb="Publish" act={publish} onClose={() => setPublishing("")}>
          <p>A version can never be changed, only followed or rolled back.</p>
          <Warnings of={warnings} />
          <TextArea label="Release notes" name="notes" rows={3} />
          {entry.published && (
            <ShareField
              placeholder="Every conversation, at once"
              defaultValue={entry.rollout?.percent}
              hint={`With a share, the rest stay on version ${entry.rollout?.stableVersion ?? entry.published.version}.${entry.rollout ? " Without one, the rollout ends." : ""}`}
            />
          )}
        </FormDialog>
      )}
    </>
  );
}
