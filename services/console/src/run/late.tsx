// The first answer wins. Whoever came second must not take the winner's result for their own.
import { reasonOf } from "@/api/errors";
import { keyedStore } from "@/lib/store";
import { Notice } from "@/ui/states";

const TOO_LATE = ["ALREADY_DECIDED", "APPROVAL_EXPIRED", "WAIT_CLOSED", "RUN_CANCELLED"];

/** The ids of the waits to which this person's answer came too late. */
export const lateAnswers = keyedStore<true>();

export async function noteIfLate(id: string, answering: Promise<unknown>) {
  try {
    await answering;
  } catch (error) {
    if (!TOO_LATE.includes(reasonOf(error))) throw error;
    lateAnswers.set(id, true);
  }
}

export function LateNotice({ id, outcome }: { id: string; outcome: string }) {
  if (!lateAnswers.use().has(id)) return null;
  return <Notice tone="bad">Yours came too late, and was not used. {outcome}</Notice>;
}
