// Each control changes its own field of the message and passes the rest on untouched.
import { create } from "@bufbuild/protobuf";
import { useState } from "react";
import { ExampleSchema, type Agent } from "@proto/agent_pb";
import type { Problem } from "@proto/agents_pb";
import { ModelSettingsSchema, type ModelSettings } from "@proto/message_pb";
import { plainly } from "@/api/errors";
import { useAgentNames, useAgentToolNames, useModelNames } from "@/api/names";
import { ContextFields, LimitFields } from "@/run/LimitFields";
import { ListField, NumberField, Select, TextArea, TextField } from "@/ui/fields";
import { Card } from "@/ui/layout";
import { CheckFields } from "../tests/CheckFields";
import { Drawing } from "./Drawing";
import { GraphFields } from "./GraphFields";
import { strategyOf } from "./parts";
import { Rows } from "./Rows";

const STRATEGIES: Record<string, string> = {
  tool_loop: "The model calls tools until it can answer.",
  single: "One model call over the assembled context.",
  plan: "Makes a plan, runs its steps and plans again if one fails.",
  auto: "The model chooses between a tool loop and a plan.",
  research: "Searches, reads and takes notes, then writes a cited report.",
  sequential: "Each member gets the last one's output.",
  parallel: "Members run at once. A coordinator may merge their outputs.",
  hierarchical: "A coordinator delegates to members until it is done.",
  graph: "Declared nodes, and edges with conditions.",
};

function StrategyField({
  value,
  onChange,
  problem,
}: {
  value: string;
  onChange: (strategy: string) => void;
  problem?: string;
}) {
  const known = Object.keys(STRATEGIES);
  const [typing, setTyping] = useState(false);
  const strategy = value || "tool_loop";
  if (typing || !known.includes(strategy)) {
    return (
      <TextField
        label="Strategy"
        autoFocus={typing}
        suggest={known}
        {...{ value, onChange, problem }}
        onFocus={() => setTyping(true)}
        onBlur={() => setTyping(false)}
      />
    );
  }
  return (
    <Select
      label="Strategy"
      hint={STRATEGIES[strategy]}
      problem={problem}
      options={[...known, ["", "From an extension…"]]}
      value={strategy}
      onChange={(chosen) => (chosen ? onChange(chosen) : setTyping(true))}
    />
  );
}

interface Props {
  agent: Agent;
  problems: Problem[];
  onChange: (agent: Agent) => void;
}

export function AgentFields({ agent, problems, onChange }: Props) {
  const tools = useAgentToolNames();
  const agents = useAgentNames().filter((name) => name !== agent.name);
  const strategy = strategyOf(agent);
  const settings = agent.modelSettings ?? create(ModelSettingsSchema);
  const tune = (change: Partial<ModelSettings>) => onChange({ ...agent, modelSettings: { ...settings, ...change } });
  const bind = <K extends keyof Agent>(key: K) => ({
    value: agent[key],
    onChange: (value: Agent[K]) => onChange({ ...agent, [key]: value }),
    problem: plainly(
      problems.find(({ field }) => field.match(/^\w+/)?.[0].replaceAll("_", "") === key.toLowerCase())?.message ?? "",
    ),
  });
  // A field that holds something stays in view whatever the strategy, so that it can be cleared.
  const shows = (value: unknown, ...strategies: string[]) => Boolean(value) || strategies.includes(strategy);

  return (
    <>
      <Card title="Behaviour">
        <TextArea label="Description" {...bind("description")} />
        <TextArea label="Instructions" className="tall" {...bind("instructions")} />
        <div className="columns">
          <StrategyField {...bind("strategy")} />
          <Select
            label="Who may run it"
            options={[
              [agent.access === "member" ? "member" : "", "Everyone in the tenant"],
              ["admin", "Admins"],
            ]}
            {...bind("access")}
          />
        </div>
        <ListField
          label="Tools"
          hint="Only these ever run. ask_user, sleep and wait_for_event let it wait, and name.* is all of a server's tools."
          suggest={tools}
          {...bind("tools")}
        />
        <ListField
          label="Members"
          hint="Other agents, in order: name, or name@3 for one version."
          suggest={agents}
          {...bind("members")}
        />
        <div className="columns">
          {shows(agent.coordinator, "parallel", "hierarchical") && (
            <TextField label="Coordinator" suggest={agents} {...bind("coordinator")} />
          )}
          {shows(agent.maxRounds, "sequential") && (
            <NumberField
              label="Rounds"
              max={100}
              value={agent.maxRounds || undefined}
              onChange={(rounds = 0) => onChange({ ...agent, maxRounds: rounds })}
            />
          )}
        </div>
      </Card>
      <Drawing agent={agent} />
      {shows(agent.graph?.nodes.length || agent.graph?.edges.length, "graph") && (
        <GraphFields members={agents} tools={agent.tools} {...bind("graph")} />
      )}
      <Card title="Model">
        <ListField
          label="Models"
          hint="Aliases or provider/model, tried in order. Empty means default."
          suggest={useModelNames()}
          {...bind("model")}
        />
        <div className="columns narrow">
          <NumberField
            label="Temperature"
            max={2}
            step="any"
            value={settings.temperature}
            onChange={(temperature) => tune({ temperature })}
          />
          <NumberField
            label="Output tokens"
            value={settings.maxOutputTokens || undefined}
            onChange={(maxOutputTokens = 0) => tune({ maxOutputTokens })}
          />
          <TextField
            label="Effort"
            placeholder="Default"
            suggest={["low", "medium", "high"]}
            value={settings.effort}
            onChange={(effort) => tune({ effort })}
          />
        </div>
      </Card>
      <Card title="Context">
        <ContextFields {...bind("context")} />
      </Card>
      <Card title="Limits">
        <LimitFields {...bind("limits")} />
      </Card>
      <Card title="Schemas">
        <div className="columns">
          <TextArea label="Input schema" className="mono" placeholder="JSON Schema" {...bind("inputSchemaJson")} />
          <TextArea label="Output schema" className="mono" placeholder="JSON Schema" {...bind("outputSchemaJson")} />
        </div>
      </Card>
      <Card title="Examples">
        <Rows noun="example" blank={create(ExampleSchema)} {...bind("examples")}>
          {(example, set) => (
            <>
              <TextField label="Name" value={example.name} onChange={(name) => set({ name })} />
              <TextArea label="Input" value={example.input} onChange={(input) => set({ input })} />
              <CheckFields example={example} set={set} tools={agent.tools} />
            </>
          )}
        </Rows>
      </Card>
    </>
  );
}
