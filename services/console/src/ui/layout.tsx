import { timestampDate, type Timestamp } from "@bufbuild/protobuf/wkt";
import { ChevronLeft, ChevronRight } from "lucide-react";
import { useState, type ReactNode } from "react";
import { relative, words } from "@/lib/format";
import { hrefBackTo } from "@/lib/route";

interface PageProps {
  title: string;
  about?: ReactNode;
  /** The page that this one is a detail of. */
  parent?: string;
  actions?: ReactNode;
  children: ReactNode;
}

export function Page({ title, about, parent, actions, children }: PageProps) {
  return (
    <div className="page stack wide">
      <title>{`${title} · Runyard`}</title>
      <div className="row top">
        <div className="heading">
          {parent && (
            <a className="back" href={hrefBackTo(parent)}>
              <ChevronLeft /> {words(parent)}
            </a>
          )}
          <h1>{title}</h1>
          <div className="muted">{about}</div>
        </div>
        <div className="row">{actions}</div>
      </div>
      {children}
    </div>
  );
}

export function Card({ title, actions, children }: { title: string; actions?: ReactNode; children: ReactNode }) {
  return (
    <section className="card stack">
      <div className="row">
        <h2 className="grow">{title}</h2>
        {actions}
      </div>
      {children}
    </section>
  );
}

export type Tone = "good" | "warn" | "bad" | "info" | "plain";

export function Badge({ tone = "plain", children }: { tone?: Tone; children: ReactNode }) {
  return <span className={`badge ${tone}`}>{children}</span>;
}

/** Labelled values. Empty ones are left out. */
export function Facts({ of, look = "facts" }: { of: Record<string, ReactNode>; look?: "facts" | "figures" }) {
  return (
    <dl className={look}>
      {Object.entries(of).map(
        ([label, value]) =>
          value && (
            <div key={label}>
              <dt>{label}</dt>
              <dd>{value}</dd>
            </div>
          ),
      )}
    </dl>
  );
}

interface TabsProps {
  label: string;
  tabs: string[];
  value: string;
  onChange: (tab: string) => void;
}

export function Tabs({ label, tabs, value, onChange }: TabsProps) {
  return (
    <div className="tabs" role="group" aria-label={label}>
      {tabs.map((tab) => (
        <button key={tab} type="button" aria-pressed={tab === value} onClick={() => onChange(tab)}>
          {words(tab)}
        </button>
      ))}
    </div>
  );
}

/** Its content, which may be large, is rendered only while it is open. */
export function Fold({
  summary,
  className,
  children,
}: {
  summary: ReactNode;
  className?: string;
  children: ReactNode;
}) {
  const [open, setOpen] = useState(false);
  return (
    <details className={className ?? "fold"} onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>
        <ChevronRight className="chevron" />
        {summary}
      </summary>
      {open && <div className="stack">{children}</div>}
    </details>
  );
}

export function When({ time }: { time?: Timestamp }) {
  if (!time) return "–";
  const date = timestampDate(time);
  return (
    <time dateTime={date.toISOString()} title={date.toLocaleString()}>
      {relative(date)}
    </time>
  );
}
