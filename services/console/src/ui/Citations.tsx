import { createContext, use, useState } from "react";
import type { Hit } from "@proto/message_pb";
import { Dialog } from "./dialogs";
import { Passage } from "./Passage";

/** The passages that `[1]` and so on refer to. */
export const Citations = createContext<readonly Hit[]>([]);

/** `[1]` or `[1, 3]`. */
export const CITATION = /(\[\d{1,4}(?:, ?\d{1,4})*\])/;

/** Numbers that are not all sources are left as they were written. */
function Citation({ text }: { text: string }) {
  const [shown, setShown] = useState(0);
  const hits = use(Citations);
  const numbers = text.slice(1, -1).split(",").map(Number);
  if (!numbers.every((number) => hits[number - 1])) return text;
  return (
    <>
      {numbers.map((number, index) => (
        <button
          key={index}
          className="citation"
          aria-label={`Source ${number}: ${hits[number - 1]!.document}`}
          onClick={() => setShown(number)}
        >
          {number}
        </button>
      ))}
      {shown > 0 && (
        <Dialog title={`Source ${shown}`} onClose={() => setShown(0)}>
          <Passage hit={hits[shown - 1]!} />
        </Dialog>
      )}
    </>
  );
}

export function Cited({ text }: { text: string }) {
  return text.split(CITATION).map((piece, index) => (index % 2 ? <Citation key={index} text={piece} /> : piece));
}
