// Builds elements from the parser's tokens, so no text from a model is ever parsed as HTML.
import MarkdownIt, { type Token } from "markdown-it";
import { createElement, Fragment, memo, useDeferredValue, useMemo, type ReactNode } from "react";
import { Cited } from "./Citations";

const parser = new MarkdownIt({ html: false, linkify: true });
// The parser bounds the nesting of blocks, but not of emphasis.
const MAX_DEPTH = 50;

/** Only web and mail addresses become links. */
function link(address: unknown, content: ReactNode) {
  if (typeof address !== "string" || !/^(https?:\/\/|mailto:)/i.test(address)) return content;
  return (
    <a href={address} title={address} target="_blank" rel="noopener noreferrer">
      {content}
    </a>
  );
}

function leaf(token: Token): ReactNode {
  switch (token.type) {
    case "inline":
      return render(token.children ?? []);
    case "text":
      return <Cited text={token.content} />;
    case "code_inline":
      return <code>{token.content}</code>;
    case "code_block":
    case "fence":
      return <pre className="code">{token.content}</pre>;
    case "image":
      // Fetching it would hand its address, and any data in that, to another host.
      return link(token.attrGet("src"), `[image: ${token.content || "not loaded"}]`);
    default:
      return token.tag ? createElement(token.tag) : token.content;
  }
}

function element(opening: Token, content: ReactNode): ReactNode {
  if (opening.hidden) return content;
  switch (opening.tag) {
    case "a":
      return link(opening.attrGet("href"), content);
    case "h1":
    case "h2":
      return <h3>{content}</h3>;
    case "ol":
      return <ol start={Number(opening.attrGet("start") ?? 1)}>{content}</ol>;
    case "table":
      return <table tabIndex={0}>{content}</table>;
    default:
      return createElement(opening.tag, { "data-style": opening.attrGet("style") }, content);
  }
}

const keyed = (nodes: ReactNode[]) => nodes.map((node, index) => <Fragment key={index}>{node}</Fragment>);

function render(tokens: Token[]) {
  const top: ReactNode[] = [];
  const open: { opening: Token; content: ReactNode[] }[] = [];
  const add = (node: ReactNode) => (open.at(-1)?.content ?? top).push(node);
  for (const token of tokens) {
    if (token.nesting && token.level >= MAX_DEPTH) continue;
    if (token.nesting > 0) open.push({ opening: token, content: [] });
    else if (token.nesting === 0) add(leaf(token));
    else {
      const { opening, content } = open.pop()!;
      add(element(opening, keyed(content)));
    }
  }
  return keyed(top);
}

export const Markdown = memo(({ text }: { text: string }) => {
  // While a long answer streams, typing and scrolling come first.
  const shown = useDeferredValue(text);
  return <div className="markdown">{useMemo(() => render(parser.parse(shown, {})), [shown])}</div>;
});
