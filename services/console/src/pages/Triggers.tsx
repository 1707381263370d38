import { Pencil, Plus, Trash2, Zap } from "lucide-react";
import { useState } from "react";
import type { Trigger } from "@proto/agent_pb";
import { AgentService } from "@proto/agents_pb";
import { useAgentNames } from "@/api/names";
import { allPages, POLL, usePages } from "@/api/queries";
import { useMe } from "@/api/session";
import { call } from "@/api/transport";
import { href } from "@/lib/route";
import { Ask, SecretDialog } from "@/ui/dialogs";
import { Select, TextArea, TextField } from "@/ui/fields";
import { Page, When } from "@/ui/layout";
import { Empty, Loaded } from "@/ui/states";
import { Table } from "@/ui/Table";
import { NameField } from "./agents/parts";

const { apply, deleteTrigger, listTriggers } = AgentService.method;

function TriggerFields({ trigger }: { trigger?: Trigger }) {
  const [source, setSource] = useState<string>(trigger?.source.case ?? "schedule");
  const schedule = trigger?.source.case === "schedule" ? trigger.source.value : undefined;
  return (
    <>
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

function Source({ trigger: { source } }: { trigger: Trigger }) {
  if (source.case !== "schedule") return "Webhook";
  return (
    <>
      <code>{source.value.cron}</code> {source.value.timezone || "UTC"}
    </>
  );
}

export function Triggers() {
  const query = usePages(
    listTriggers,
    {},
    (page) => page.triggers.map((row) => ({ ...row, trigger: row.trigger! })),
    POLL,
  );
  const { tenant } = useMe();
  const [secret, setSecret] = useState("");

  async function save(field: (name: string) => string) {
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
    setSecret((await call(apply, { triggers: [trigger] })).applied[0]?.secret ?? "");
  }

  // Applying a name that is taken would replace that trigger.
  async function add(field: (name: string) => string) {
    const pages = await allPages(listTriggers, {});
    const taken = pages.some((page) => page.triggers.some((row) => row.trigger?.name === field("name")));
    if (taken) throw new Error("There is already a trigger of that name.");
    await save(field);
  }

  return (
    <Page
      title="Triggers"
      about="Start runs on a schedule or from a signed webhook."
      actions={
        <Ask primary icon={Plus} label="New trigger" title="New trigger" verb="Create" act={add}>
          <TriggerFields />
        </Ask>
      }
    >
      <Loaded
        query={query}
        empty={
          <Empty icon={Zap} title="No triggers yet">
            Each firing starts exactly one run.
          </Empty>
        }
      >
        {(rows) => (
          <Table
            label="Triggers"
            rows={rows}
            rowKey={(row) => row.trigger.name}
            columns={[
              {
                title: "Trigger",
                kind: "main",
                cell: ({ trigger, lastProblem }) => (
                  <>
                    <p className="strong">{trigger.name}</p>
                    <p className="muted small clamp">{trigger.input}</p>
                    {trigger.source.case === "webhook" && (
                      <code>
                        POST /api/v1/triggers/{encodeURIComponent(tenant)}/{trigger.name}
                      </code>
                    )}
                    <p className="error small">{lastProblem}</p>
                  </>
                ),
              },
              { title: "Fired by", cell: ({ trigger }) => <Source trigger={trigger} /> },
              { title: "Agent", cell: ({ trigger }) => trigger.agent },
              { title: "Runs as", cell: ({ trigger }) => trigger.user },
              { title: "Next", cell: (row) => <When time={row.nextTime} /> },
              {
                title: "Last run",
                cell: (row) => (row.lastRunId ? <a href={href("runs", row.lastRunId)}>Open</a> : "–"),
              },
              {
                title: "Actions",
                kind: "actions",
                cell: ({ trigger }) => (
                  <>
                    <Ask icon={Pencil} title={`Edit ${trigger.name}`} verb="Save" act={save}>
                      <TriggerFields trigger={trigger} />
                    </Ask>
                    <Ask
                      icon={Trash2}
                      title={`Delete ${trigger.name}`}
                      verb="Delete"
                      danger
                      act={() => call(deleteTrigger, { name: trigger.name })}
                    >
                      <p>It will start no more runs.</p>
                    </Ask>
                  </>
                ),
              },
            ]}
          />
        )}
      </Loaded>
      {secret && <SecretDialog title="Webhook signing secret" secret={secret} onClose={() => setSecret("")} />}
    </Page>
  );
}
