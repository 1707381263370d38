import { useState } from "react";
import type { Trigger } from "@proto/agent_pb";
import { AgentService } from "@proto/agents_pb";
import { useAgentNames } from "@/api/names";
import { call } from "@/api/transport";
import { Select, TextArea, TextField } from "@/ui/fields";
import { NameField } from "../agents/parts";

/** Gives the secret of a new webhook. With no etag in the form, the name must be free. */
export async function saveTrigger(field: (name: string) => string) {
  const schedule = { cron: field("cron"), timezone: field("timezone") };
  const source =
    field("source") === "schedule"
      ? ({ case: "schedule", value: schedule } as const)
      : ({ case: "webhook", value: {} } as const);
  const trigger = {
    name: field("name"),
    agent: field("agent"),
    user: field("user"),
    input: field("input"),
    overlap: field("overlap"),
    source,
  };

  const triggerEtags = { [trigger.name]: field("etag") };
  return (await call(AgentService.method.apply, { triggers: [trigger], triggerEtags })).applied[0]?.secret ?? "";
}

/** It holds on to the trigger as it was when the form opened, whatever is read meanwhile. */
export function TriggerFields(opened: { trigger?: Trigger; etag?: string }) {
  const [{ trigger, etag }] = useState(opened);
  const [source, setSource] = useState<string>(trigger?.source.case ?? "schedule");
  const schedule = trigger?.source.case === "schedule" ? trigger.source.value : undefined;
  return (
    <>
      <input type="hidden" name="etag" value={etag ?? ""} />
      <NameField defaultValue={trigger?.name} readOnly={Boolean(trigger)} />
      <div className="columns narrow">
        <TextField label="Agent" name="agent" required suggest={useAgentNames()} defaultValue={trigger?.agent} />
        <TextField label="Runs as" name="user" placeholder="You" defaultValue={trigger?.user} />
      </div>
      <TextArea label="Input" name="input" defaultValue={trigger?.input} />
      <div className="columns narrow">
        <Select
          label="Fired by"
          name="source"
          options={[
            ["schedule", "A schedule"],
            ["webhook", "A signed webhook"],
          ]}
          value={source}
          onChange={setSource}
        />
        <Select
          label="If the last run is unfinished"
          name="overlap"
          options={[
            ["", "Default"],
            ["skip", "Skip"],
            ["queue", "Queue"],
          ]}
          defaultValue={trigger?.overlap}
        />
      </div>
      {source === "schedule" && (
        <div className="columns narrow">
          <TextField
            label="Cron"
            name="cron"
            className="mono"
            required
            placeholder="0 6 * * *"
            defaultValue={schedule?.cron}
          />
          <TextField
            label="Time zone"
            name="timezone"
            placeholder="UTC"
            suggest={Intl.supportedValuesOf("timeZone")}
            defaultValue={schedule?.timezone}
          />
        </div>
      )}
    </>
  );
}
