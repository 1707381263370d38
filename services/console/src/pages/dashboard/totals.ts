import type { RunStats } from "@proto/orchestrator_pb";
import { sum, totalCost } from "@/lib/format";

export function totals(rows: RunStats[]) {
  const succeeded = sum(rows, (row) => row.succeeded);
  const failed = sum(rows, (row) => row.failed);
  const cancelled = sum(rows, (row) => row.cancelled);
  const runs = succeeded + failed + cancelled;
  return {
    runs,
    succeeded,
    failed,
    cancelled,
    ...totalCost(rows),
    // A cancelled run is neither a success nor a failure.
    successRate: succeeded + failed ? succeeded / (succeeded + failed) : null,
    latency: runs ? (sum(rows, (row) => row.activeSeconds) * 1000) / runs : null,
  };
}
