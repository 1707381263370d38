// The limits and context settings, which an agent declares and a run may override.
import { create } from "@bufbuild/protobuf";
import { durationFromMs, durationMs } from "@bufbuild/protobuf/wkt";
import { ContextOptionsSchema, LimitsSchema, type ContextOptions, type Limits } from "@proto/agent_pb";
import { useCollectionNames } from "@/api/names";
import { ListField, NumberField, Select, TextArea } from "@/ui/fields";

export function LimitFields({
  value = create(LimitsSchema),
  onChange,
}: {
  value?: Limits;
  onChange: (limits: Limits) => void;
}) {
  const set = (change: Partial<Limits>) => onChange({ ...value, ...change });
  return (
    <div className="columns narrow">
      <NumberField label="Model steps" min={1} value={value.maxSteps} onChange={(maxSteps) => set({ maxSteps })} />
      <NumberField label="Tool calls" value={value.maxToolCalls} onChange={(maxToolCalls) => set({ maxToolCalls })} />
      <NumberField
        label="Total tokens"
        min={1}
        max={2 ** 62}
        value={value.maxTotalTokens}
        onChange={(total) => set({ maxTotalTokens: total === undefined ? total : BigInt(total) })}
      />
      <NumberField
        label="Cost (USD)"
        step="any"
        value={value.maxCostUsd}
        onChange={(maxCostUsd) => set({ maxCostUsd })}
      />
      <NumberField
        label="Time (seconds)"
        step="any"
        value={value.timeout && durationMs(value.timeout) / 1000}
        onChange={(seconds) =>
          set({ timeout: seconds === undefined ? seconds : durationFromMs(Math.round(seconds * 1000)) })
        }
      />
    </div>
  );
}

interface ContextProps {
  value?: ContextOptions;
  onChange: (context: ContextOptions) => void;
}

export function ContextFields({ value = create(ContextOptionsSchema), onChange }: ContextProps) {
  const set = (change: Partial<ContextOptions>) => onChange({ ...value, ...change });
  return (
    <>
      <ListField
        label="Collections"
        hint="Searched before the first model call. * means all."
        suggest={useCollectionNames()}
        value={value.collections}
        onChange={(collections) => set({ collections })}
      />
      <div className="columns narrow">
        <TextArea label="Search for" placeholder="The input" value={value.query} onChange={(query) => set({ query })} />
        <NumberField
          label="History messages"
          max={1000}
          value={value.historyWindow}
          onChange={(historyWindow) => set({ historyWindow })}
        />
        <Select
          label="Long-term memory"
          options={[
            ["", "Default"],
            ["true", "On"],
            ["false", "Off"],
          ]}
          value={String(value.useMemory ?? "")}
          onChange={(choice) => set({ useMemory: choice ? choice === "true" : undefined })}
        />
      </div>
    </>
  );
}
