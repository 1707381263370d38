import { useQuery } from "@tanstack/react-query";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { RunState } from "@proto/run_pb";
import { POLL } from "@/api/queries";
import { call } from "@/api/transport";
import { cost, count, duration, tokens, versioned, words } from "@/lib/format";
import { href } from "@/lib/route";
import { isOver } from "@/run/parts";
import { Diff } from "@/ui/Diff";
import { Page } from "@/ui/layout";
import { Loaded } from "@/ui/states";

async function describe(id: string) {
  const { run, events } = await call(OrchestratorService.method.exportRun, {
    id,
    withoutModelRequests: true,
    withoutAttachments: true,
  });
  const calls = events.flatMap(({ kind }) => (kind.case === "modelFinished" ? kind.value.toolCalls : []));
  if (!run) throw new Error(`There is no run ${id}.`);
  const facts: Record<string, string> = {
    Agent: versioned(run.agent, run.agentVersion),
    State: words(RunState[run.state]),
    Input: run.input,
    Output: run.output || (run.error?.message ?? ""),
    "Tool calls": calls.map(({ tool, argumentsJson }) => `${tool} ${argumentsJson}`).join("\n"),
    Model: run.model,
    "Active time": duration(run.activeTime),
    Tokens: count(tokens(run.usage)),
    Cost: cost(run.usage),
  };
  return { facts, over: isOver(run) };
}

export function Compare({ first, second }: { first: string; second: string }) {
  const query = useQuery({
    queryKey: ["compare", first, second],
    queryFn: () => Promise.all([describe(first), describe(second)]),
    refetchInterval: ({ state }) => !state.data?.every(({ over }) => over) && POLL.refetchInterval,
  });
  const link = (id: string) => <a href={href("runs", id)}>{id}</a>;
  return (
    <Page title="Compare runs" parent="runs">
      <Loaded query={query}>
        {([left, right]) => (
          <Diff
            titles={[link(first), link(second)]}
            rows={Object.entries(left.facts).map(([field, before]) => ({
              field,
              before,
              after: right.facts[field] ?? "",
            }))}
          />
        )}
      </Loaded>
    </Page>
  );
}
