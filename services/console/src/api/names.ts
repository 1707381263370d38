// The names that forms suggest.
import { AgentService } from "@proto/agents_pb";
import { RetrievalService } from "@proto/retrieval_pb";
import { ModelRouterService } from "@proto/router_pb";
import { ToolService } from "@proto/tool_pb";
import { useAllPages, useRpc } from "./queries";
import { useIsAdmin } from "./session";

export function useAgentNames() {
  const { data = [] } = useAllPages(AgentService.method.listAgents, {});
  return data.flatMap((page) => page.agents.filter((entry) => entry.published).map((entry) => entry.name));
}

export function useToolNames() {
  return useRpc(ToolService.method.listTools, {}).data?.tools.map((tool) => tool.name) ?? [];
}

/** What an agent may list. The tool service knows nothing of the waits, which the run answers itself. */
export function useAgentToolNames() {
  const tools = useToolNames();
  const globs = tools.filter((name) => name.includes(".")).map((name) => `${name.split(".")[0]}.*`);
  return [...new Set([...tools, ...globs, "ask_user", "sleep", "wait_for_event"])];
}

export function useCollectionNames() {
  const { data = [] } = useAllPages(RetrievalService.method.listCollections, {});
  return [...new Set(data.flatMap((page) => page.collections.map((collection) => collection.name)))];
}

export function useModelNames() {
  const { data } = useRpc(ModelRouterService.method.listModels, useIsAdmin() ? {} : null);
  return [...new Set(data?.models.flatMap((model) => [...model.aliases, model.name]))];
}
