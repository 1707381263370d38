import { AgentService } from "@proto/agents_pb";
import type { Run } from "@proto/run_pb";
import { useRpc } from "@/api/queries";
import { Select } from "@/ui/fields";
import { Notice } from "@/ui/states";
import { runsHref } from "./filters";

export function Indexing() {
  return <Notice tone="warn">Older runs are still being indexed. Until then, filters and figures miss some.</Notice>;
}

/** Each leads to the runs that have it. */
export function Labels({ run }: { run: Run }) {
  return (
    <div className="row labels">
      {Object.entries(run.labels)
        .sort()
        .map((pair) => (
          <a
            key={pair[0]}
            className="badge plain clip"
            href={runsHref({ labels: String(new URLSearchParams([pair])) })}
          >
            {pair.join("=")}
          </a>
        ))}
    </div>
  );
}

export function LabelFilter({ onAdd }: { onAdd: (key: string, value: string) => void }) {
  return (
    <form
      onSubmit={(event) => {
        event.preventDefault();
        const [key = "", ...value] = String(new FormData(event.currentTarget).get("label")).split("=");
        onAdd(key.trim(), value.join("=").trim());
        event.currentTarget.reset();
      }}
    >
      <input
        name="label"
        aria-label="Label"
        placeholder="Label: key=value"
        title="A key and a value, such as region=eu. Enter adds it."
        pattern="\s*[^=\s][^=]*=.*"
        autoComplete="off"
        size={14}
        required
      />
    </form>
  );
}

export function VersionFilter({ agent, ...select }: { agent: string; value: string; onChange: (to: string) => void }) {
  const newest = useRpc(AgentService.method.getAgent, { name: agent }).data?.published?.version ?? 0;
  const versions = new Set([...Array.from({ length: newest }, (_, index) => newest - index), Number(select.value), 0]);
  const options = [...versions].map((version) => [version, version ? `Version ${version}` : "No version"] as const);
  return <Select label="Version" options={[["", "Any version"], ...options]} {...select} />;
}
