// Controls for a value that a JSON Schema describes. Values stay JSON text, so what nobody touches stays exact.
import { useState } from "react";
import { words } from "@/lib/format";
import { jsonOf, membersOf, objectOf, textOf } from "@/lib/json";
import { Select, TextArea, TextField } from "./fields";

export interface Schema {
  type?: string | string[];
  title?: string;
  description?: string;
  format?: string;
  default?: unknown;
  enum?: unknown[];
  enumNames?: string[];
  oneOf?: { const?: unknown; title?: string }[];
  anyOf?: Schema[];
  properties?: Record<string, Schema>;
  required?: string[];
}

export const parseSchema = (json: string): Schema => Object(JSON.parse(json || "{}"));

/** Pairs of a value as JSON and its name, if the schema allows only a few. */
export function choicesOf(schema: Schema): [string, string][] | undefined {
  const choice = (value: unknown, name?: string): [string, string] => [
    JSON.stringify(value),
    name ?? textOf(JSON.stringify(value)),
  ];
  if (schema.enum) return schema.enum.map((value, index) => choice(value, schema.enumNames?.[index]));
  if (schema.oneOf?.every((option) => option.const !== undefined))
    return schema.oneOf.map((option) => choice(option.const, option.title));
  return schema.type === "boolean" ? [choice(true, "Yes"), choice(false, "No")] : undefined;
}

export function defaultOf({ properties, default: own }: Schema): string {
  if (own !== undefined) return JSON.stringify(own);
  if (!properties) return "";
  return objectOf(
    Object.entries(properties).flatMap(([name, each]) =>
      each.default === undefined ? [] : [[name, JSON.stringify(each.default)] as const],
    ),
  );
}

interface Props {
  label: string;
  schema: Schema;
  /** JSON, or empty for no value. */
  value: string;
  onChange: (json: string) => void;
  required?: boolean;
}

function ValueField({ label, schema, value, onChange, required, problem }: Props & { problem?: string }) {
  const [isText] = useState(() => {
    const types = [schema, ...(schema.anyOf ?? [])].flatMap(({ type }) => type ?? []).filter((type) => type !== "null");
    return value ? value.startsWith('"') : types.length > 0 && types.every((type) => type === "string");
  });
  // What is typed is left alone, so that half a number or half a list survives.
  const [text, setText] = useState(isText ? textOf(value) : value);
  const common = { label: schema.title ?? label, hint: schema.description, problem, required };
  const choices = choicesOf(schema);
  if (choices) return <Select {...common} options={[["", "Choose…"], ...choices]} value={value} onChange={onChange} />;
  function type(typed: string) {
    setText(typed);
    onChange(typed && (isText ? JSON.stringify(typed) : jsonOf(typed)));
  }
  if (schema.type === "number" || schema.type === "integer")
    return <TextField {...common} value={text} onChange={type} />;
  return (
    <TextArea
      {...common}
      className={isText ? undefined : "mono"}
      placeholder={isText ? schema.format : "JSON"}
      value={text}
      onChange={type}
    />
  );
}

/** One control for each member of an object, or one for any other value. `problems` are by member. */
export function SchemaFields({ problems = {}, ...props }: Props & { problems?: Record<string, string> }) {
  const { schema, value, onChange } = props;
  const members = membersOf(value) ?? new Map<string, string>();
  // A member that the schema leaves out, such as a bound argument, is kept as it is.
  const described = Object.keys(schema.properties ?? {});
  const [names] = useState(described.length ? described : [...members.keys()]);
  if (!names.length && !schema.properties) return <ValueField {...props} />;
  const set = (name: string, json: string) =>
    onChange(objectOf([...new Map(members).set(name, json)].filter(([, each]) => each)));
  return names.map((name) => (
    <ValueField
      key={name}
      label={words(name)}
      schema={Object(schema.properties?.[name])}
      required={schema.required?.includes(name) && members.get(name) !== '""'}
      problem={Object.hasOwn(problems, name) ? problems[name] : undefined}
      value={members.get(name) ?? ""}
      onChange={(json) => set(name, json)}
    />
  ));
}
