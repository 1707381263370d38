import { create, fromJson, toJson, type JsonObject } from "@bufbuild/protobuf";
import { useMemo } from "react";
import { RunOptionsSchema, type RunOptions } from "@proto/run_pb";
import { useOwn } from "@/api/session";
import { keyedStore } from "@/lib/store";

export const NO_OPTIONS = create(RunOptionsSchema);

type Choices = { agent?: string; options?: JsonObject };

const NO_CHOICES: Choices = {};
const NO_FILES: File[] = [];
const attached = keyedStore<File[]>();

/**
 * What is set up for a conversation's next message, or for a new chat's if the id is empty. The agent and the
 * options hold in every tab, since losing them would quietly turn redaction off. The text stays in this one.
 */
export function useDraft(id: string) {
  const [input, setInput] = useOwn(sessionStorage, `message ${id}`, "");
  const [choices, setChoices] = useOwn(localStorage, `choices ${id}`, NO_CHOICES);
  const options = useMemo(
    () => fromJson(RunOptionsSchema, choices.options ?? {}, { ignoreUnknownFields: true }),
    [choices],
  );
  return {
    input,
    files: attached.use().get(id) ?? NO_FILES,
    choices,
    options,
    setInput: (text: string) => setInput(text || undefined),
    setFiles: (files: File[]) => attached.set(id, files.length ? files : undefined),
    setChoices,
    setOptions: (changed: RunOptions) =>
      setChoices({ ...choices, options: toJson(RunOptionsSchema, changed) as JsonObject }),
  };
}

export type Draft = ReturnType<typeof useDraft>;
