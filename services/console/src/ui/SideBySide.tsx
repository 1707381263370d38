import type { ReactNode } from "react";

/** The same figures for each of a few things. It stays a table at phone width. */
export function SideBySide({ sides }: { sides: { title: string; figures: Record<string, ReactNode> }[] }) {
  const names = [...new Set(sides.flatMap(({ figures }) => Object.keys(figures).filter((name) => figures[name])))];
  return (
    <table className="sides">
      <thead>
        <tr>
          <td />
          {sides.map(({ title }, index) => (
            <th key={index} scope="col">
              {title}
            </th>
          ))}
        </tr>
      </thead>
      <tbody>
        {names.map((name) => (
          <tr key={name}>
            <th scope="row">{name}</th>
            {sides.map(({ figures }, index) => (
              <td key={index}>{figures[name] || "–"}</td>
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}
