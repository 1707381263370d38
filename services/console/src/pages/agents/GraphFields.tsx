import { create } from "@bufbuild/protobuf";
import { GraphEdgeSchema, GraphNodeSchema, GraphSchema, type Graph } from "@proto/agent_pb";
import { NumberField, Select, TextArea, TextField } from "@/ui/fields";
import { Card } from "@/ui/layout";
import { Rows } from "./Rows";

const ACTIONS = ["member", "tool", "approval"] as const;

interface Props {
  value?: Graph;
  onChange: (graph: Graph) => void;
  members: string[];
  tools: string[];
}

export function GraphFields({ value: graph = create(GraphSchema), onChange, members, tools }: Props) {
  const ids = [...new Set(graph.nodes.map((node) => node.id))];
  return (
    <>
      <Card title="Nodes">
        <p className="muted">The run starts at the first node.</p>
        <Rows
          noun="node"
          blank={create(GraphNodeSchema)}
          value={graph.nodes}
          onChange={(nodes) => onChange({ ...graph, nodes })}
        >
          {({ id, action, input, maxVisits }, set) => {
            const { case: kind = "member", value = "" } = action;
            const target = { value, onChange: (text: string) => set({ action: { case: kind, value: text } }) };
            return (
              <>
                <TextField label="Id" value={id} onChange={(id) => set({ id })} />
                <Select
                  label="Kind"
                  options={[...ACTIONS]}
                  value={kind}
                  onChange={(chosen) => set({ action: { case: chosen as typeof kind, value } })}
                />
                {kind === "approval" ? (
                  <TextArea label="Question" {...target} />
                ) : (
                  <TextField label="Runs" suggest={kind === "tool" ? tools : members} {...target} />
                )}
                <TextArea label="Input (CEL)" className="mono" value={input} onChange={(input) => set({ input })} />
                <NumberField
                  label="Most visits"
                  max={100}
                  value={maxVisits || undefined}
                  onChange={(visits = 0) => set({ maxVisits: visits })}
                />
              </>
            );
          }}
        </Rows>
      </Card>
      <Card title="Edges">
        <Rows
          noun="edge"
          blank={create(GraphEdgeSchema)}
          value={graph.edges}
          onChange={(edges) => onChange({ ...graph, edges })}
        >
          {(edge, set) => (
            <>
              <TextField label="From" suggest={ids} value={edge.from} onChange={(from) => set({ from })} />
              <TextField label="To" suggest={ids} value={edge.to} onChange={(to) => set({ to })} />
              <TextArea
                label="When (CEL)"
                className="mono"
                placeholder="Always"
                value={edge.when}
                onChange={(when) => set({ when })}
              />
            </>
          )}
        </Rows>
      </Card>
    </>
  );
}
