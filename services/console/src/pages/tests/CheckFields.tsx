import type { Example } from "@proto/agent_pb";
import { ListField, TextArea } from "@/ui/fields";

interface Props {
  example: Example;
  set: (change: Partial<Example>) => void;
  tools: string[];
}

/** What a run must do to pass, for an agent's example or a kept case. */
export function CheckFields({ example, set, tools }: Props) {
  return (
    <>
      <ListField label="Output contains" value={example.contains} onChange={(contains) => set({ contains })} />
      <ListField
        label="Tools called"
        suggest={tools}
        value={example.toolsCalled}
        onChange={(toolsCalled) => set({ toolsCalled })}
      />
      <ListField
        label="Conditions"
        hint="In CEL, such as seconds < 20."
        value={example.checks}
        onChange={(checks) => set({ checks })}
      />
      <TextArea
        label="Judge"
        hint="What a good answer is like. A model scores it."
        value={example.judge}
        onChange={(judge) => set({ judge })}
      />
      <TextArea
        label="Expected schema"
        className="mono"
        value={example.outputSchemaJson}
        onChange={(outputSchemaJson) => set({ outputSchemaJson })}
      />
    </>
  );
}
