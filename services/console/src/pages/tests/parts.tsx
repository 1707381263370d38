import { TestState, type TestSide } from "@proto/cases_pb";
import { versioned, words } from "@/lib/format";
import { Badge, type Tone } from "@/ui/layout";

const TONES: Partial<Record<TestState, Tone>> = {
  [TestState.RUNNING]: "info",
  [TestState.PASSED]: "good",
  [TestState.FAILED]: "bad",
};

export function TestBadge({ state }: { state: TestState }) {
  return <Badge tone={TONES[state]}>{words(TestState[state])}</Badge>;
}

/** A bare name has moved on since, so the version that ran is shown. */
export const nameOf = (side?: TestSide) =>
  side?.version ? versioned(side.name, side.version) : (side?.reference ?? "");
