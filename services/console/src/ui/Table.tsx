import type { ReactNode } from "react";

interface Column<T> {
  title: string;
  cell: (row: T) => ReactNode;
  /** A `main` column takes the spare width. An `actions` column shows no title. */
  kind?: "main" | "number" | "actions";
}

interface Props<T> {
  label: string;
  rows: readonly T[];
  rowKey: (row: T) => string;
  columns: (Column<T> | false)[];
}

/** At phone width each row becomes a card, whose cells are labelled from `data-title`. */
export function Table<T>({ label, rows, rowKey, columns }: Props<T>) {
  const shown = columns.filter((column) => column !== false);
  return (
    <div className="table" role="group" aria-label={label} tabIndex={0}>
      <table>
        <thead>
          <tr>
            {shown.map(({ title, kind }) => (
              <th key={title} className={kind}>
                <span className={kind === "actions" ? "sr-only" : undefined}>{title}</span>
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row) => (
            <tr key={rowKey(row)}>
              {shown.map(({ title, kind, cell }) => (
                <td key={title} className={kind} data-title={title}>
                  {cell(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}
