import { equals } from "@bufbuild/protobuf";
import { ArrowUp, CircleStop, Paperclip, SlidersHorizontal } from "lucide-react";
import { useMemo, useRef, useState } from "react";
import { OrchestratorService } from "@proto/orchestrator_pb";
import { RunOptionsSchema, type Run, type RunOptions } from "@proto/run_pb";
import { useAgentNames, useModelNames, useToolNames } from "@/api/names";
import { useAction } from "@/api/queries";
import { call } from "@/api/transport";
import { randomId, readBytes } from "@/lib/browser";
import { useParam } from "@/lib/route";
import { ContextFields, LimitFields } from "@/run/LimitFields";
import { Button, IconButton } from "@/ui/buttons";
import { Checkbox, Chip, ListField } from "@/ui/fields";
import { Problem } from "@/ui/states";
import { NO_OPTIONS, useDraft } from "./useDraft";

function Options({ value, onChange }: { value: RunOptions; onChange: (options: RunOptions) => void }) {
  const set = (change: Partial<RunOptions>) => onChange({ ...value, ...change });
  return (
    <section className="options stack" aria-label="Run options">
      <p className="muted small">Empty fields follow the agent. Only an admin can go beyond what it allows.</p>
      <div className="columns">
        <ListField
          label="Models"
          suggest={useModelNames()}
          value={value.models}
          onChange={(models) => set({ models })}
        />
        <ListField label="Tools" suggest={useToolNames()} value={value.tools} onChange={(tools) => set({ tools })} />
      </div>
      <ContextFields value={value.context} onChange={(context) => set({ context })} />
      <LimitFields value={value.limits} onChange={(limits) => set({ limits })} />
      <div className="row">
        <Checkbox label="Redact personal data" checked={value.redactPii} onChange={(redactPii) => set({ redactPii })} />
        <Checkbox label="Hold back writes" checked={value.holdWrites} onChange={(holdWrites) => set({ holdWrites })} />
        <Checkbox label="No tools" checked={value.noTools} onChange={(noTools) => set({ noTools })} />
      </div>
    </section>
  );
}

/** The options that guard something are named, so that it shows when they are on. */
function OptionChips({ value, onChange }: { value: RunOptions; onChange: (options: RunOptions) => void }) {
  const { redactPii, holdWrites } = value;
  const guards = { ...NO_OPTIONS, redactPii, holdWrites };
  return (
    <>
      {redactPii && <Chip text="Redacting" onRemove={() => onChange({ ...value, redactPii: false })} />}
      {holdWrites && <Chip text="Holding back writes" onRemove={() => onChange({ ...value, holdWrites: false })} />}
      {!equals(RunOptionsSchema, value, guards) && <Chip text="Custom options" onRemove={() => onChange(guards)} />}
    </>
  );
}

interface Props {
  conversationId: string;
  isNew: boolean;
  lastAgent?: string;
  /** The run that has yet to end, if any. */
  active?: Run;
  onStarted: (run: Run, files: string[]) => void;
}

export function Composer({ conversationId, isNew, lastAgent, active, onStarted }: Props) {
  const started = useDraft(conversationId);
  const fresh = useDraft("");
  const { input, files, choices, options, setInput, setFiles, setChoices, setOptions } = isNew ? fresh : started;
  const [linkedAgent, setLinkedAgent] = useParam("agent");
  const agent = linkedAgent || choices.agent || lastAgent || "assistant";
  const agents = new Set([...useAgentNames(), agent]);
  const [optionsOpen, setOptionsOpen] = useState(false);
  const [sent, setSent] = useState(0);
  const picker = useRef<HTMLInputElement>(null);
  // Sending the same message again after a failure starts no second run.
  const requestId = useMemo(randomId, [agent, input, files, options, sent]);

  const stop = useAction((id: string) => call(OrchestratorService.method.cancelRun, { id }));
  async function start() {
    const attachments = await Promise.all(
      files.map(async (file) => ({
        name: file.name,
        mediaType: file.type || "application/octet-stream",
        data: await readBytes(file),
      })),
    );
    const request = { agent, input, conversationId, requestId, options, attachments };
    const run = await call(OrchestratorService.method.createRun, request);
    started.setChoices({ ...choices, agent });
    if (isNew) fresh.setChoices(undefined);
    onStarted(
      run,
      files.map((file) => file.name),
    );
  }

  async function steer({ id }: Run) {
    if (files.length)
      throw new Error("A run that is under way takes no attachments. Remove them, or wait for its end.");
    await call(OrchestratorService.method.steerRun, { id, input, requestId });
  }

  const send = useAction(async () => {
    await (active ? steer(active) : start());
    setInput("");
    setFiles([]);
    setOptionsOpen(false);
    setSent(sent + 1);
  });
  const ready = Boolean(input.trim() || files.length) && !send.isPending;

  return (
    <form
      className="composer stack"
      onSubmit={(event) => {
        event.preventDefault();
        if (ready) send.mutate();
      }}
    >
      <Problem error={send.error ?? stop.error} />
      {optionsOpen && !active && <Options value={options} onChange={setOptions} />}
      <div className="composer-box">
        <div className="row">
          <OptionChips value={options} onChange={setOptions} />
          {files.map((file, index) => (
            <Chip key={index} text={file.name} onRemove={() => setFiles(files.toSpliced(index, 1))} />
          ))}
        </div>
        <textarea
          aria-label="Message"
          placeholder={active ? `Tell ${active.agent} something while it works` : `Message ${agent}`}
          rows={1}
          autoFocus
          readOnly={send.isPending}
          value={input}
          onChange={(event) => setInput(event.target.value)}
          onKeyDown={(event) => {
            if (event.key !== "Enter" || event.shiftKey || event.nativeEvent.isComposing) return;
            event.preventDefault();
            event.currentTarget.form?.requestSubmit();
          }}
        />
        <div className="row">
          <select
            aria-label="Agent"
            value={agent}
            disabled={Boolean(active)}
            onChange={({ target }) => (setLinkedAgent(""), setChoices({ ...choices, agent: target.value }))}
          >
            {[...agents].map((name) => (
              <option key={name}>{name}</option>
            ))}
          </select>
          <input
            ref={picker}
            type="file"
            hidden
            multiple
            accept="image/png,image/jpeg,image/gif,image/webp,application/pdf"
            onChange={({ target }) => {
              setFiles([...files, ...(target.files ?? [])]);
              target.value = "";
            }}
          />
          <IconButton icon={Paperclip} label="Attach images or PDFs" onClick={() => picker.current?.click()} />
          <IconButton
            icon={SlidersHorizontal}
            label="Options"
            disabled={Boolean(active)}
            aria-expanded={optionsOpen}
            onClick={() => setOptionsOpen(!optionsOpen)}
          />
          <span className="grow" />
          {/* Stop never takes the place of Send, where the second click of a double click would land. */}
          {active && (
            <IconButton icon={CircleStop} label="Stop" busy={stop.isPending} onClick={() => stop.mutate(active.id)} />
          )}
          <Button type="submit" tone="primary" icon={ArrowUp} busy={send.isPending} disabled={!ready}>
            Send
          </Button>
        </div>
      </div>
    </form>
  );
}
