import { MessageSquareText, ThumbsDown, ThumbsUp } from "lucide-react";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { Rating, type Run } from "@proto/run_pb";
import { refresh, useAction, useRpc } from "@/api/queries";
import { useMe } from "@/api/session";
import { call } from "@/api/transport";
import { IconButton } from "@/ui/buttons";
import { Ask } from "@/ui/dialogs";
import { TextArea } from "@/ui/fields";
import { Problem } from "@/ui/states";

const { getRun, rateRun } = OrchestratorService.method;
const CHOICES = [
  { value: Rating.GOOD, icon: ThumbsUp, label: "Good answer" },
  { value: Rating.BAD, icon: ThumbsDown, label: "Bad answer" },
];

/** A rating comes after a run's last event, so `stored` must be a run that was read, never one from its log. */
export function Rate({ id, stored }: { id: string; stored?: Run }) {
  const me = useMe();
  const { data: run = stored } = useRpc(getRun, stored ? null : { id });
  const { rating, ratingComment = "", ratedBy } = run ?? {};
  const rate = useAction(async (next: Rating) => {
    await call(rateRun, { id, rating: next, comment: next ? ratingComment : "" });
    await refresh();
  });
  return (
    <>
      {CHOICES.map(({ value, ...button }) => (
        <IconButton
          key={value}
          {...button}
          aria-pressed={rating === value}
          onClick={() => run && !rate.isPending && rate.mutate(rating === value ? Rating.UNSPECIFIED : value)}
        />
      ))}
      <Ask
        icon={MessageSquareText}
        title="Comment on this answer"
        verb="Save"
        gone={!rating}
        act={(field) => call(rateRun, { id, rating, comment: field("comment").trim() })}
      >
        <TextArea label="Comment" name="comment" maxLength={4000} defaultValue={ratingComment} />
      </Ask>
      {ratingComment && <q className="prose">{ratingComment}</q>}
      {ratedBy && ratedBy !== me.user && <span className="muted">Rated by {ratedBy}</span>}
      <Problem error={rate.error} />
    </>
  );
}
