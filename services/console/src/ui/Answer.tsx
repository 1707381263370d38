import { words } from "@/lib/format";
import { jsonTokens, membersOf, textOf } from "@/lib/json";
import { Code } from "./Exact";
import { Markdown } from "./Markdown";

const MAX_DEPTH = 3;

function Value({ json, depth }: { json: string; depth: number }) {
  const members = depth < MAX_DEPTH && membersOf(json);
  if (!members || !members.size)
    return /^[{[]/.test(json) ? <Code text={json} /> : <p className="prose">{textOf(json)}</p>;
  return (
    <dl className="members stack">
      {[...members].map(([name, value]) => (
        <div key={name}>
          <dt>{words(name)}</dt>
          <dd>
            <Value json={value} depth={depth + 1} />
          </dd>
        </div>
      ))}
    </dl>
  );
}

/** What an agent said: Markdown, or labelled values if it is a JSON object. */
export function Answer({ text }: { text: string }) {
  return /^[{[]/.test(text) && jsonTokens(text) ? <Value json={text} depth={0} /> : <Markdown text={text} />;
}
