import { Plus, Trash2 } from "lucide-react";
import type { ReactNode } from "react";
import { Button, IconButton } from "@/ui/buttons";

interface Props<T> {
  noun: string;
  blank: T;
  value: T[];
  onChange: (rows: T[]) => void;
  children: (row: T, set: (change: Partial<T>) => void) => ReactNode;
}

/** Edits a repeated message. */
export function Rows<T>({ noun, blank, value, onChange, children }: Props<T>) {
  return (
    <>
      {value.map((row, index) => (
        <div key={index} className="form-row" role="group" aria-label={`${noun} ${index + 1}`}>
          <div className="columns narrow grow">
            {children(row, (change) => onChange(value.with(index, { ...row, ...change })))}
          </div>
          <IconButton
            icon={Trash2}
            label={`Remove ${noun} ${index + 1}`}
            onClick={() => onChange(value.toSpliced(index, 1))}
          />
        </div>
      ))}
      <div>
        <Button icon={Plus} onClick={() => onChange([...value, blank])}>
          Add {noun}
        </Button>
      </div>
    </>
  );
}
