import { diffWordsWithSpace } from "diff";
import { memo, type ReactNode } from "react";

const Words = memo(({ before, after }: { before: string; after: string }) => {
  // Texts too far apart to align quickly are shown as replaced whole.
  const changes = diffWordsWithSpace(before, after, { timeout: 200 }) ?? [
    { value: before, removed: true, added: false },
    { value: after, removed: false, added: true },
  ];
  return (
    <>
      <td>
        {changes.map(({ value, added, removed }, index) =>
          removed ? <del key={index}>{value}</del> : !added && value,
        )}
      </td>
      <td>
        {changes.map(({ value, added, removed }, index) =>
          added ? <ins key={index}>{value}</ins> : !removed && value,
        )}
      </td>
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
