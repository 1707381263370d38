import { Search, X } from "lucide-react";
import { useEffect, useId, useRef, useState, type ComponentProps, type ReactNode } from "react";
import { useSettled } from "@/lib/browser";

interface Labelled {
  label: string;
  hint?: string;
  problem?: string;
}

type Props<Tag extends "input" | "textarea" | "select"> = Labelled &
  Omit<ComponentProps<Tag>, "onChange"> & { onChange?: (value: string) => void };

function Field({ label, hint, problem, children }: Labelled & { children: (control: object) => ReactNode }) {
  const id = useId();
  return (
    <div className="field">
      <label htmlFor={id}>{label}</label>
      {children({ id, "aria-describedby": `${id}-note`, "aria-invalid": Boolean(problem) })}
      <p id={`${id}-note`} className={problem ? "small error" : "small muted"}>
        {problem || hint}
      </p>
    </div>
  );
}

function Suggestions({ id, of }: { id: string; of: string[] }) {
  return (
    <datalist id={id}>
      {of.map((value) => (
        <option key={value} value={value} />
      ))}
    </datalist>
  );
}

export function TextField({
  label,
  hint,
  problem,
  onChange,
  suggest,
  ...rest
}: Props<"input"> & { suggest?: string[] }) {
  const list = useId();
  return (
    <Field {...{ label, hint, problem }}>
      {(control) => (
        <>
          <input
            {...control}
            list={suggest && list}
            autoComplete="off"
            onChange={(e) => onChange?.(e.target.value)}
            {...rest}
          />
          {suggest && <Suggestions id={list} of={suggest} />}
        </>
      )}
    </Field>
  );
}

export function TextArea({ label, hint, problem, onChange, ...rest }: Props<"textarea">) {
  return (
    <Field {...{ label, hint, problem }}>
      {(control) => <textarea {...control} rows={1} onChange={(e) => onChange?.(e.target.value)} {...rest} />}
    </Field>
  );
}

/** `options` are values, or pairs of a value and its text. */
export function Select(props: Props<"select"> & { options: readonly (string | readonly [string | number, string])[] }) {
  const { label, hint, problem, onChange, options, ...rest } = props;
  const pairs = options.map((option) => (typeof option === "string" ? ([option, option] as const) : option));
  return (
    <Field {...{ label, hint, problem }}>
      {(control) => (
        <select {...control} onChange={(e) => onChange?.(e.target.value)} {...rest}>
          {pairs.map(([value, text]) => (
            <option key={value} value={value}>
              {text}
            </option>
          ))}
        </select>
      )}
    </Field>
  );
}

interface NumberProps extends Labelled {
  value: number | bigint | undefined;
  onChange: (value: number | undefined) => void;
  min?: number;
  max?: number;
  step?: "any";
}

/** Empty means unset. Text that is out of range is not passed on, and stops its form from being sent. */
export function NumberField({ value, onChange, min = 0, max = 2 ** 31 - 1, step, ...labelled }: NumberProps) {
  const [invalid, setInvalid] = useState("");
  const input = useRef<HTMLInputElement>(null);
  // What is typed is left alone, so "0." survives. A value changed from outside replaces it.
  useEffect(() => {
    const element = input.current!;
    if (element === document.activeElement) return;
    element.value = value?.toString() ?? "";
    setInvalid("");
  }, [value]);
  return (
    <TextField
      type="number"
      placeholder="Default"
      ref={input}
      {...{ min, max, step, ...labelled }}
      problem={invalid || labelled.problem}
      onInput={({ currentTarget: typed }) => {
        setInvalid(typed.validationMessage);
        if (typed.validity.valid) onChange(typed.value ? typed.valueAsNumber : undefined);
      }}
    />
  );
}

export function Checkbox({
  label,
  onChange,
  ...rest
}: Omit<Props<"input">, "onChange"> & { onChange?: (on: boolean) => void }) {
  return (
    <label className="check">
      <input type="checkbox" onChange={(event) => onChange?.(event.target.checked)} {...rest} />
      {label}
    </label>
  );
}

export function Chip({ text, onRemove }: { text: string; onRemove: () => void }) {
  return (
    <span className="chip">
      {text}
      <button type="button" aria-label={`Remove ${text}`} onClick={onRemove}>
        <X />
      </button>
    </span>
  );
}

interface ListProps extends Labelled {
  value: string[];
  onChange: (value: string[]) => void;
  suggest?: string[];
}

/** An ordered list of names. Enter, or leaving the field, adds what was typed. */
export function ListField({ value, onChange, suggest = [], ...labelled }: ListProps) {
  const list = useId();
  const add = (input: HTMLInputElement) => {
    if (input.value.trim()) onChange([...value, input.value.trim()]);
    input.value = "";
  };
  return (
    <Field {...labelled}>
      {(control) => (
        <div className="list-field">
          {value.map((item, index) => (
            <Chip key={index} text={item} onRemove={() => onChange(value.toSpliced(index, 1))} />
          ))}
          <input
            {...control}
            list={list}
            placeholder="Add…"
            autoComplete="off"
            onBlur={(event) => add(event.target)}
            onKeyDown={(event) => {
              if (event.key !== "Enter") return;
              event.preventDefault();
              add(event.currentTarget);
            }}
          />
          <Suggestions id={list} of={suggest.filter((name) => !value.includes(name))} />
        </div>
      )}
    </Field>
  );
}

/** Reports its text once the typing pauses. */
export function SearchBox({
  label,
  value,
  onChange,
  maxLength = 256,
}: {
  label: string;
  maxLength?: number;
  value: string;
  onChange: (text: string) => void;
}) {
  const [text, setText] = useState(value);
  const settled = useSettled(text);
  useEffect(() => setText(value), [value]);
  useEffect(() => {
    if (settled !== value) onChange(settled);
  }, [settled]);
  return (
    <div className="search">
      <Search />
      <input
        type="search"
        aria-label={label}
        placeholder={label}
        maxLength={maxLength}
        value={text}
        onChange={(event) => setText(event.target.value)}
      />
    </div>
  );
}
