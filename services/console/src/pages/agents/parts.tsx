import type { Agent } from "@proto/agent_pb";
import type { AgentEntry } from "@proto/agents_pb";
import { TextField } from "@/ui/fields";
import { Badge } from "@/ui/layout";

export const strategyOf = (agent: Agent) => agent.strategy || "tool_loop";

export function NameField(props: { defaultValue?: string; readOnly?: boolean }) {
  const hint = "Letters, digits, dots, dashes and underscores.";
  return (
    <TextField
      label="Name"
      name="name"
      required
      pattern="[A-Za-z0-9][A-Za-z0-9_.\-]{0,63}"
      hint={hint}
      title={hint}
      {...props}
    />
  );
}

export function Standing({ entry }: { entry: AgentEntry }) {
  return (
    <>
      {entry.builtin ? (
        <Badge>Built in</Badge>
      ) : (
        entry.published && <Badge tone="good">v{entry.published.version}</Badge>
      )}
      {entry.rollout && <Badge tone="info">Rollout {entry.rollout.percent}%</Badge>}
      {entry.draft && <Badge tone="warn">Draft</Badge>}
      {entry.archived && <Badge>Archived</Badge>}
    </>
  );
}
