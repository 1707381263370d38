import { X, type LucideIcon } from "lucide-react";
import { useEffect, useId, useRef, useState, type ReactNode, type SyntheticEvent } from "react";
import { useAction } from "@/api/queries";
import { Button, CopyButton, IconButton } from "./buttons";
import { Notice, Problem } from "./states";

interface DialogProps {
  title: string;
  onClose: () => void;
  children?: ReactNode;
}

export function Dialog({ title, onClose, children }: DialogProps) {
  const dialog = useRef<HTMLDialogElement>(null);
  const titleId = useId();
  useEffect(() => {
    const opener = document.activeElement as HTMLElement | null;
    dialog.current?.showModal();
    dialog.current?.querySelector<HTMLElement>("input, textarea, select")?.focus();
    return () => opener?.focus();
  }, []);
  return (
    <dialog ref={dialog} aria-labelledby={titleId} onClose={onClose}>
      <div className="stack">
        <div className="row">
          <h2 id={titleId} className="grow">
            {title}
          </h2>
          <IconButton icon={X} label="Close" onClick={onClose} />
        </div>
        {children}
      </div>
    </dialog>
  );
}

interface FormProps extends Omit<DialogProps, "onClose"> {
  verb: string;
  danger?: boolean;
  /** `field` gives the value of a named control. The dialog closes on success and shows any failure. */
  act: (field: (name: string) => string) => Promise<unknown>;
}

export function FormDialog({ verb, danger, act, children, ...dialog }: FormProps & DialogProps) {
  const action = useAction((form: FormData) => act((name) => String(form.get(name) ?? "")));
  const submit = (event: SyntheticEvent<HTMLFormElement>) => {
    event.preventDefault();
    action.mutate(new FormData(event.currentTarget), { onSuccess: dialog.onClose });
  };
  return (
    <Dialog {...dialog}>
      <form className="stack" onSubmit={submit}>
        {children}
        <Problem error={action.error} />
        <div className="row end">
          <Button onClick={dialog.onClose}>Cancel</Button>
          <Button type="submit" tone={danger ? "danger" : "primary"} busy={action.isPending}>
            {verb}
          </Button>
        </div>
      </form>
    </Dialog>
  );
}

interface AskProps extends FormProps {
  icon?: LucideIcon;
  /** The button's text. Without it the button is an icon, named by the title. */
  label?: string;
  primary?: boolean;
  /** Takes the button away, and leaves a dialog that is open with what was typed. */
  gone?: boolean;
}

/** A button that asks for details or confirmation before it acts. */
export function Ask({ icon, label, primary, gone, ...form }: AskProps) {
  const [open, setOpen] = useState(false);
  return (
    <>
      {gone ? null : icon && !label ? (
        <IconButton icon={icon} label={form.title} onClick={() => setOpen(true)} />
      ) : (
        <Button icon={icon} tone={primary ? "primary" : undefined} onClick={() => setOpen(true)}>
          {label}
        </Button>
      )}
      {open && <FormDialog {...form} onClose={() => setOpen(false)} />}
    </>
  );
}

export function SecretDialog({ secret, children, ...dialog }: DialogProps & { secret: string }) {
  return (
    <Dialog {...dialog}>
      <Notice tone="warn">Copy it now. It is shown only this once.</Notice>
      <div className="row">
        <input className="grow mono" aria-label="Secret" readOnly value={secret} onFocus={(e) => e.target.select()} />
        <CopyButton text={secret} label="Copy secret" />
      </div>
      {children}
    </Dialog>
  );
}
