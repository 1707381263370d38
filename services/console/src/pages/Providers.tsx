import { Cpu } from "lucide-react";
import { ModelRouterService, type ModelStatus } from "@proto/router_pb";
import { POLL, useAllPages, useRpc } from "@/api/queries";
import { cost, count, sum, totalCost } from "@/lib/format";
import { Badge, Page, When } from "@/ui/layout";
import { Empty, Loaded, Problem } from "@/ui/states";
import { Table } from "@/ui/Table";

function Breaker({ restingUntil, restingReason }: ModelStatus) {
  if (!restingUntil) return <Badge tone="good">Ready</Badge>;
  return (
    <>
      <Badge tone="bad">Resting</Badge>
      <p className="small muted">
        {restingReason}; back <When time={restingUntil} />
      </p>
    </>
  );
}

export function Providers() {
  const query = useRpc(ModelRouterService.method.listModels, {}, POLL);
  const usage = useAllPages(ModelRouterService.method.getUsage, {}, POLL);
  const used = (model: ModelStatus) =>
    usage.data?.flatMap((page) => page.totals).filter((row) => row.model === model.name) ?? [];
  return (
    <Page title="Providers" about="A model that fails rests for a while, and the next one in its alias answers.">
      <Problem error={query.isSuccess && usage.error} />
      <Loaded query={query}>
        {({ models }) =>
          models.length ? (
            <Table
              label="Models"
              rows={models}
              rowKey={(model) => model.name}
              columns={[
                { title: "Model", kind: "main", cell: (model) => <span className="strong mono">{model.name}</span> },
                { title: "Breaker", cell: (model) => <Breaker {...model} /> },
                { title: "API", cell: (model) => model.api },
                { title: "Aliases", cell: (model) => model.aliases.join(", ") },
                {
                  title: "Window",
                  kind: "number",
                  cell: (model) => (model.contextWindow ? count(model.contextWindow) : "–"),
                },
                {
                  title: "Calls, 30 days",
                  kind: "number",
                  cell: (model) => count(sum(used(model), (row) => row.calls)),
                },
                {
                  title: "Cost, 30 days",
                  kind: "number",
                  cell: (model) =>
                    model.priced ? cost(totalCost(used(model).map((row) => row.usage))) : "Unknown: no price",
                },
              ]}
            />
          ) : (
            <Empty icon={Cpu} title="No models">
              Set a provider's key, or add <code>providers</code> and <code>models</code> to runyard.yaml.
            </Empty>
          )
        }
      </Loaded>
    </Page>
  );
}
