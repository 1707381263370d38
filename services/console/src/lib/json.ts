// JSON as text. Parsing it would round large numbers and drop repeated keys.
const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{[]\s*[}\]]|[{}[\],:]|[^\s"{}[\],:]+/g;

/** Null if the text is not JSON. */
export function jsonTokens(text: string) {
  try {
    JSON.parse(text);
    return text.match(TOKEN);
  } catch {
    return null;
  }
}

/** An object's members, each with its value as it was written. Null for any other text. */
export function membersOf(text: string) {
  const tokens = jsonTokens(text);
  if (!tokens?.[0].startsWith("{")) return null;
  const members = new Map<string, string>();
  let depth = 0;
  let start = 1;
  tokens.forEach((token, index) => {
    if (depth === 1 && (token === "," || token === "}")) {
      members.set(JSON.parse(tokens[start]!), tokens.slice(start + 2, index).join(""));
      start = index + 1;
    }
    if (token === "{" || token === "[") depth++;
    if (token === "}" || token === "]") depth--;
  });
  return members;
}

export const objectOf = (members: Iterable<readonly [string, string]>) =>
  `{${Array.from(members, ([name, value]) => `${JSON.stringify(name)}:${value}`).join(",")}}`;

/** A string without its quotes, and any other value as it was written. */
export const textOf = (json: string): string => (json.startsWith('"') ? JSON.parse(json) : json);

/** What was typed, as JSON: itself if it is that, and else a string. */
export const jsonOf = (text: string) => (jsonTokens(text) ? text : JSON.stringify(text));
