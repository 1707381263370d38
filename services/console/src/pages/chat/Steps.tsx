import { Bot, ListChecks, LoaderCircle } from "lucide-react";
import type { ReactNode } from "react";
import { plural } from "@/lib/format";
import { Outcome } from "@/run/ApprovalCard";
import type { Branch, Step } from "@/run/log";
import { PlanSteps, ToolCall } from "@/run/parts";
import { StepCard, waitOutcome, waitTitle } from "@/run/WaitCard";
import { Answer } from "@/ui/Answer";
import { Badge, Fold } from "@/ui/layout";

interface Props {
  branches: Branch[];
  over: boolean;
  owner: string;
}

function Message({ step: { text, remark }, over }: { step: Step; over: boolean }) {
  return (
    <div className="question">
      {text}
      {remark && <p className="small muted">{over ? "The run ended first. The next one will see this." : remark}</p>}
    </div>
  );
}

function StepView({ step, branches, over, owner }: Props & { step: Step }) {
  const { kind, approval, wait, plan } = step;
  const busy = !step.end && !over;
  const fold = (summary: ReactNode, content: ReactNode) => <Fold summary={summary}>{content}</Fold>;
  const card = <StepCard step={step} owner={owner} />;
  if (kind === "model") return step.text && !step.aside && <Answer text={step.text} />;
  if (kind === "tool") return <ToolCall call={step} busy={busy} />;
  if (kind === "message") return <Message step={step} over={over} />;
  if (kind === "summary") return fold(step.name, <p className="prose">{step.text}</p>);
  if (approval?.decision)
    return fold(
      <>
        <Outcome approval={approval} /> <span className="clip">{approval.tool || approval.reason}</span>
      </>,
      card,
    );
  if (wait?.end)
    return fold(
      <>
        <Badge>{waitOutcome(wait)}</Badge> <span className="clip">{wait.prompt || waitTitle(wait)}</span>
      </>,
      card,
    );
  if (plan)
    return fold(
      <>
        <ListChecks /> Plan of {plural(plan.steps.length, "step")}
      </>,
      <PlanSteps plan={plan} />,
    );
  if (kind !== "member") return null;
  return fold(
    <>
      {busy ? <LoaderCircle className="spin" /> : <Bot />} {step.name} {step.failed && <Badge tone="bad">Failed</Badge>}
    </>,
    <>
      <Steps branches={branches} over={over} owner={owner} />
      {step.failed && <p className="error">{step.text}</p>}
    </>,
  );
}

/** A run's steps as a conversation shows them. Open waits are left to their cards. */
export function Steps({ branches, ...rest }: Props) {
  return branches.map(({ step, children }) => <StepView key={step.id} step={step} branches={children} {...rest} />);
}
