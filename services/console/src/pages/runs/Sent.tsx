// What a run was given, and what its models were sent.
import { Paperclip } from "lucide-react";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { useRpc } from "@/api/queries";
import { download } from "@/lib/browser";
import { Button } from "@/ui/buttons";
import { Code } from "@/ui/Exact";
import { Loaded, Notice, Problem } from "@/ui/states";

const { exportRun, getModelRequest } = OrchestratorService.method;

export function Attachments({ runId }: { runId: string }) {
  const { data, error } = useRpc(exportRun, { id: runId, withoutModelRequests: true }, { staleTime: "static" });
  return (
    <div className="row">
      {data?.attachments.map(({ name, data }, index) => (
        <Button key={index} icon={Paperclip} onClick={() => download(name, data.slice())}>
          {name || "Attachment"}
        </Button>
      ))}
      <Problem error={error} />
    </div>
  );
}

export function ModelRequest(which: { runId: string; step: string }) {
  return (
    <Loaded query={useRpc(getModelRequest, which, { staleTime: "static" })}>
      {({ requestJson, note }) => (
        <>
          {note && <Notice>{note}</Notice>}
          <Code text={requestJson} />
        </>
      )}
    </Loaded>
  );
}
