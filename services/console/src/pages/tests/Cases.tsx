import { create, toJsonString } from "@bufbuild/protobuf";
import { ClipboardCheck, Pencil, Trash2 } from "lucide-react";
import { useState, type ReactNode } from "react";
import { ExampleSchema, type Example } from "@proto/agent_pb";
import { CaseService, type Case } from "@proto/cases_pb";
import type { Run } from "@proto/run_pb";
import { useToolNames } from "@/api/names";
import { usePages, useRpc } from "@/api/queries";
import { call } from "@/api/transport";
import { href } from "@/lib/route";
import { Button, IconButton } from "@/ui/buttons";
import { Ask, FormDialog } from "@/ui/dialogs";
import { Code } from "@/ui/Exact";
import { TextField } from "@/ui/fields";
import { Card, Facts, Fold, When } from "@/ui/layout";
import { Empty, Loaded } from "@/ui/states";
import { CheckFields } from "./CheckFields";

const { deleteCase, getCase, listCases, saveCase } = CaseService.method;

interface FormProps {
  title: string;
  runId: string;
  initial?: Example;
  onSaved?: (saved: Case) => void;
  onClose: () => void;
  children?: ReactNode;
}

function CaseForm({ runId, initial, onSaved, children, ...dialog }: FormProps) {
  const [example, setExample] = useState(initial ?? create(ExampleSchema));
  const set = (change: Partial<Example>) => setExample({ ...example, ...change });
  const { name, contains, toolsCalled, checks, judge, outputSchemaJson } = example;
  const save = () =>
    call(saveCase, { runId, example: { name, contains, toolsCalled, checks, judge, outputSchemaJson } }).then(onSaved);
  return (
    <FormDialog {...dialog} verb="Save case" act={save}>
      {children}
      <TextField label="Name" value={name} onChange={(name) => set({ name })} />
      <CheckFields example={example} set={set} tools={useToolNames()} />
    </FormDialog>
  );
}

export function SaveAsCase({ run }: { run: Run }) {
  const [open, setOpen] = useState(false);
  return (
    <>
      <Button icon={ClipboardCheck} onClick={() => setOpen(true)}>
        Save as case
      </Button>
      {open && (
        <CaseForm
          title="Save this run as a case"
          runId={run.id}
          onSaved={({ agent }) => (location.hash = `${href("agents", agent)}?tab=cases`)}
          onClose={() => setOpen(false)}
        >
          <p>
            A test sends its input and history again, and tools answer from the recording. Say what a good run must do.
            If it is a case already, this replaces its checks.
          </p>
          {run.ratingComment && <q className="prose muted">{run.ratingComment}</q>}
        </CaseForm>
      )}
    </>
  );
}

function Whole({ id }: { id: string }) {
  return (
    <Loaded query={useRpc(getCase, { id })}>
      {({ example }) => example && <Code text={toJsonString(ExampleSchema, example, { useProtoFieldName: true })} />}
    </Loaded>
  );
}

function CaseCard({ kept: { id, runId, user, createTime, leftOut, example = create(ExampleSchema) } }: { kept: Case }) {
  const [editing, setEditing] = useState(false);
  const name = example.name || id;
  return (
    <Card
      title={name}
      actions={
        <>
          <IconButton icon={Pencil} label={`Edit ${name}`} onClick={() => setEditing(true)} />
          <Ask icon={Trash2} title={`Delete ${name}`} verb="Delete" danger act={() => call(deleteCase, { id })}>
            <p>Later tests go without it. Its run stays.</p>
          </Ask>
        </>
      }
    >
      <p className="prose">{example.input}</p>
      <Facts
        of={{
          "Output contains": example.contains.join(", "),
          "Tools called": example.toolsCalled.join(", "),
          Conditions: example.checks.length > 0 && <code>{example.checks.join("; ")}</code>,
          Judge: example.judge,
          From: <a href={href("runs", runId)}>A run of {user}</a>,
          Saved: <When time={createTime} />,
          "Kept, but not shown": leftOut.join(", "),
        }}
      />
      <Fold summary="With its history and tool results">
        <Whole id={id} />
      </Fold>
      {editing && <CaseForm title={`Edit ${name}`} runId={runId} initial={example} onClose={() => setEditing(false)} />}
    </Card>
  );
}

export function Cases({ agent }: { agent: string }) {
  return (
    <Loaded
      query={usePages(listCases, { agent }, (page) => page.cases)}
      empty={
        <Empty icon={ClipboardCheck} title="No cases yet">
          Open a finished run and choose “Save as case”.
        </Empty>
      }
    >
      {(cases) => cases.map((kept) => <CaseCard key={kept.id} kept={kept} />)}
    </Loaded>
  );
}
