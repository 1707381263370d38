import { create, equals } from "@bufbuild/protobuf";
import { ArrowUp, Paperclip, SlidersHorizontal, Square } from "lucide-react";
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

const NO_OPTIONS = create(RunOptionsSchema);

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

interface Props {
  conversationId: string;
  lastAgent?: string;
  /** The run that has yet to end, if any. */
  active?: Run;
  onStarted: (run: Run, files: string[]) => void;
}

export function Composer({ conversationId, lastAgent, active, onStarted }: Props) {
  const [linkedAgent] = useParam("agent");
  const [chosenAgent, setAgent] = useState(linkedAgent);
  const agent = chosenAgent || lastAgent || "assistant";
  const agents = new Set([...useAgentNames(), agent]);
  const [input, setInput] = useState("");
  const [files, setFiles] = useState<File[]>([]);
  const [options, setOptions] = useState(NO_OPTIONS);
  const [optionsOpen, setOptionsOpen] = useState(false);
  const picker = useRef<HTMLInputElement>(null);
  // Sending the same message again after a failure starts no second run.
  const requestId = useMemo(randomId, [agent, input, files, options]);

  const stop = useAction((id: string) => call(OrchestratorService.method.cancelRun, { id }));
  const send = useAction(async () => {
    const attachments = await Promise.all(
      files.map(async (file) => ({
        name: file.name,
        mediaType: file.type || "application/octet-stream",
        data: await readBytes(file),
      })),
    );
    const request = { agent, input, conversationId, requestId, options, attachments };
    onStarted(
      await call(OrchestratorService.method.createRun, request),
      files.map((file) => file.name),
    );
    setInput("");
    setFiles([]);
    setOptionsOpen(false);
  });
  const ready = Boolean(input.trim() || files.length) && !active && !send.isPending;

  return (
    <form
      className="composer stack"
      onSubmit={(event) => {
        event.preventDefault();
        if (ready) send.mutate();
      }}
    >
      <Problem error={send.error ?? stop.error} />
      {optionsOpen && <Options value={options} onChange={setOptions} />}
      <div className="composer-box">
        <div className="row">
          {!equals(RunOptionsSchema, options, NO_OPTIONS) && (
            <Chip text="Custom options" onRemove={() => setOptions(NO_OPTIONS)} />
          )}
          {files.map((file, index) => (
            <Chip key={index} text={file.name} onRemove={() => setFiles(files.toSpliced(index, 1))} />
          ))}
        </div>
        <textarea
          aria-label="Message"
          placeholder={`Message ${agent}`}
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
          <select aria-label="Agent" value={agent} onChange={(event) => setAgent(event.target.value)}>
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
            aria-expanded={optionsOpen}
            onClick={() => setOptionsOpen(!optionsOpen)}
          />
          <span className="grow" />
          {active ? (
            <Button key="stop" icon={Square} busy={stop.isPending} onClick={() => stop.mutate(active.id)}>
              Stop
            </Button>
          ) : (
            <Button type="submit" tone="primary" icon={ArrowUp} busy={send.isPending} disabled={!ready}>
              Send
            </Button>
          )}
        </div>
      </div>
    </form>
  );
}
