import { FlaskConical } from "lucide-react";
import { useState } from "react";
import type { AgentEntry } from "@proto/agents_pb";
import { CaseService } from "@proto/cases_pb";
import { useAgentNames, useModelNames } from "@/api/names";
import { call } from "@/api/transport";
import { randomId } from "@/lib/browser";
import { versioned } from "@/lib/format";
import { navigate } from "@/lib/route";
import { Ask } from "@/ui/dialogs";
import { TextField } from "@/ui/fields";
import { useEdits } from "../agents/useEdits";

/** `shown` is the draft or version on screen. Its baseline is what most conversations get. */
function Fields({ entry: { name, published, rollout }, shown }: { entry: AgentEntry; shown: string }) {
  const live = published ? versioned(name, rollout?.stableVersion ?? published.version) : "";
  const same = shown === live || (shown === name && !rollout);
  return (
    <>
      <TextField
        label="Baseline"
        name="baseline"
        defaultValue={same ? "" : live}
        suggest={useAgentNames()}
        hint="Another agent or version, such as name@3, to run on the same cases. Without one, every case must pass."
      />
      <TextField
        label="Repeats"
        name="repeats"
        type="number"
        min={1}
        max={100}
        defaultValue={1}
        hint="Runs of each case. More of them tell a change from noise."
      />
      <TextField label="Judge’s model" name="judge" placeholder="Default" suggest={useModelNames()} />
    </>
  );
}

export function StartTest({ entry, shown }: { entry: AgentEntry; shown: string }) {
  const { edit, save } = useEdits(entry);
  const [requestId] = useState(randomId);
  async function start(field: (name: string) => string) {
    await save();
    const { id } = await call(CaseService.method.startTest, {
      agent: shown,
      baseline: field("baseline").trim(),
      repeats: Number(field("repeats")),
      judgeModel: field("judge").trim(),
      requestId,
    });
    navigate("tests", id);
  }
  return (
    <Ask icon={FlaskConical} label="Test" title={`Test ${shown}`} verb="Start test" act={start}>
      <p>It runs on the agent’s examples and kept cases. Models are called for real, and writes are held back.</p>
      {edit && <p>Your unsaved edits are saved as the draft first.</p>}
      <Fields entry={entry} shown={shown} />
    </Ask>
  );
}
