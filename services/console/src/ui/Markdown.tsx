import type { Root } from "mdast";
import { findAndReplace } from "mdast-util-find-and-replace";
import { createContext, memo, use, useState, type ReactNode } from "react";
import ReactMarkdown, { type Components } from "react-markdown";
import remarkGfm from "remark-gfm";
import type { Hit } from "@proto/message_pb";
import { Dialog } from "./dialogs";
import { Passage } from "./Passage";

/** The passages that `[1]` and so on refer to. */
export const Citations = createContext<readonly Hit[]>([]);

export const CITATION = /\[(\d{1,4}(?:, ?\d{1,4})*)\]/g;

const remarkCitations = () => (tree: Root) => {
  const cite = (value: string) => ({ type: "text" as const, value, data: { hName: "cite" } });
  findAndReplace(tree, [CITATION, (_: string, numbers: string) => numbers.split(/, ?/).map(cite)], {
    ignore: ["link", "linkReference"],
  });
};

function Citation({ children }: { children?: ReactNode }) {
  const [open, setOpen] = useState(false);
  const hit = use(Citations)[Number(children) - 1];
  if (!hit) return `[${children}]`;
  return (
    <>
      <button className="citation" aria-label={`Source ${children}: ${hit.document}`} onClick={() => setOpen(true)}>
        {children}
      </button>
      {open && (
        <Dialog title={`Source ${children}`} onClose={() => setOpen(false)}>
          <Passage hit={hit} />
        </Dialog>
      )}
    </>
  );
}

/** Only web and mail addresses become links. */
function Link({ href = "", children }: { href?: string; children?: ReactNode }) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return children;
  return (
    <a href={href} title={href} target="_blank" rel="noopener noreferrer">
      {children}
    </a>
  );
}

const COMPONENTS: Components = {
  a: Link,
  cite: Citation,
  // Fetching an image would hand its address, and any data in it, to another host.
  img: ({ src, alt }) => <Link href={src}>[image: {alt || "not loaded"}]</Link>,
  input: ({ checked }) => (checked ? "☑" : "☐"),
  pre: ({ children }) => <pre className="code">{children}</pre>,
  table: ({ children }) => <table tabIndex={0}>{children}</table>,
  h1: "h3",
  h2: "h3",
};

// The parser recurses on nesting and slows down on very long text, so such text is shown as it is.
const isUnwieldy = (text: string) =>
  text.length > 200_000 || /^[ \t]*(?:(?:>|[-*+] |\d+[.)] ) *){50}|\[{200}|[*_]{200}/m.test(text);

/** Raw HTML in the text is shown as text. */
export const Markdown = memo(({ text }: { text: string }) => (
  <div className="markdown">
    {isUnwieldy(text) ? (
      <p>{text}</p>
    ) : (
      <ReactMarkdown remarkPlugins={[remarkGfm, remarkCitations]} components={COMPONENTS}>
        {text}
      </ReactMarkdown>
    )}
  </div>
));
