// Text as it really is, for people who must judge it.
import { jsonTokens } from "@/lib/json";

// Controls, bidi marks, unusual spaces and whatever else draws as nothing.
const INVISIBLE = /((?![ \n\t])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])/u;
const MAX_INDENT = 12;

export function Exact({ text }: { text: string }) {
  return text.split(INVISIBLE).map((piece, index) =>
    index % 2 ? (
      <mark key={index} className="invisible" title="An invisible character">
        U+{piece.codePointAt(0)!.toString(16).toUpperCase().padStart(4, "0")}
      </mark>
    ) : (
      piece
    ),
  );
}

function indented(tokens: string[]) {
  let depth = 0;
  const newline = () => `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`;
  return tokens.map((token, index) => {
    if (token === "{" || token === "[") depth++;
    if (token === "}" || token === "]") depth--;
    if (token === "{" || token === "[" || token === ",") return token + newline();
    if (token === "}" || token === "]") return newline() + token;
    if (token === ":") return ": ";
    return (
      // Right-to-left text in one value must not move its neighbours.
      <bdi key={index} dir="ltr" className={tokens[index + 1] === ":" ? "key" : "value"}>
        <Exact text={token} />
      </bdi>
    );
  });
}

/** JSON or plain text. Unless it must be seen `whole`, long text scrolls. */
export function Code({ text, whole }: { text: string; whole?: boolean }) {
  const tokens = jsonTokens(text);
  return (
    <pre className={whole ? "code" : "code capped"} tabIndex={whole ? undefined : 0}>
      {tokens ? indented(tokens) : <Exact text={text} />}
    </pre>
  );
}
