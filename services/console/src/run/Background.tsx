import { OrchestratorService } from "@proto/orchestrator_pb";
import { useRpc } from "@/api/queries";
import { plural } from "@/lib/format";
import { Exact } from "@/ui/Exact";
import { Loaded } from "@/ui/states";
import { ToolCall } from "./parts";

/** What the user asked for, and what the run had done when it asked for approval. */
export function Background({ id }: { id: string }) {
  const query = useRpc(OrchestratorService.method.getApprovalBackground, { id }, { staleTime: "static" });
  return (
    <Loaded query={query}>
      {({ inputs, calls, callsLeftOut }) => (
        <>
          {inputs.map((text, index) => (
            <blockquote key={index}>
              <Exact text={text} />
            </blockquote>
          ))}
          {!calls.length && <p className="muted">No call came before this one.</p>}
          {callsLeftOut > 0 && <p className="muted">After {plural(callsLeftOut, "earlier call")}:</p>}
          {calls.map(({ tool, argumentsJson, result, isError, outcomeUnknown }, index) => (
            <ToolCall
              key={index}
              call={{
                name: tool,
                input: argumentsJson,
                text: result,
                failed: isError,
                remark: outcomeUnknown ? "Outcome unknown" : undefined,
              }}
            />
          ))}
        </>
      )}
    </Loaded>
  );
}
