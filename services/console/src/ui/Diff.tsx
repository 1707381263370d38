import { diffArrays } from "diff";
import { memo, type ReactNode } from "react";

/** Each word with the space before it, so that a number is one word and a changed phrase is one mark. */
const words = (text: string) => text.split(/(?=\s)/);

const Words = memo(({ before, after }: { before: string; after: string }) => {
  // Texts too far apart to align quickly are shown as replaced whole.
  const changes = diffArrays(words(before), words(after), { timeout: 200 }) ?? [
    { value: [before], removed: true, added: false },
    { value: [after], removed: false, added: true },
  ];
  const side = (Mark: "del" | "ins", own: "removed" | "added", other: "removed" | "added") =>
    changes.map((change, index) =>
      change[own] ? <Mark key={index}>{change.value.join("")}</Mark> : !change[other] && change.value.join(""),
    );
  return (
    <>
      <td>{side("del", "removed", "added")}</td>
      <td>{side("ins", "added", "removed")}</td>
    </>
  );
});

interface Props {
  titles: [ReactNode, ReactNode];
  rows: { field: string; before: string; after: string }[];
}

export function Diff({ titles, rows }: Props) {
  return (
    <table className="diff">
      <thead>
        <tr>
          <th>Field</th>
          <th>{titles[0]}</th>
          <th>{titles[1]}</th>
        </tr>
      </thead>
      <tbody>
        {rows.map(({ field, before, after }) => (
          <tr key={field}>
            <th scope="row">{field}</th>
            <Words before={before} after={after} />
          </tr>
        ))}
      </tbody>
    </table>
  );
}
