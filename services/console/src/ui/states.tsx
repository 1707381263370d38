// What a page shows while it loads, when it has nothing and when it fails.
import type { UseInfiniteQueryResult, UseQueryResult } from "@tanstack/react-query";
import { CircleAlert, Info, TriangleAlert, type LucideIcon } from "lucide-react";
import type { ReactNode } from "react";
import { explain, labelOf, plainly } from "@/api/errors";
import { Button } from "./buttons";

const NOTICE_ICONS = { info: Info, warn: TriangleAlert, bad: CircleAlert };

export function Notice({ tone = "info", children }: { tone?: keyof typeof NOTICE_ICONS; children: ReactNode }) {
  const Icon = NOTICE_ICONS[tone];
  return (
    <div className={`notice ${tone}`} role={tone === "bad" ? "alert" : "status"}>
      <Icon />
      <div className="grow">{children}</div>
    </div>
  );
}

export function Problem({ error, retry }: { error: unknown; retry?: () => void }) {
  if (!error) return null;
  return (
    <Notice tone="bad">
      <span className="prose">{explain(error)}</span>{" "}
      {retry && (
        <button type="button" className="link" onClick={retry}>
          Try again
        </button>
      )}
    </Notice>
  );
}

export function Warnings({ of }: { of: readonly { field: string; message: string }[] }) {
  if (!of.length) return null;
  return (
    <Notice tone="warn">
      {of.map(({ field, message }, index) => (
        <p key={index}>
          {field && <span className="strong">{labelOf(field)}: </span>}
          {plainly(message)}
        </p>
      ))}
    </Notice>
  );
}

export function Loading() {
  return (
    <div className="skeleton" role="status" aria-label="Loading">
      <div />
      <div />
      <div />
    </div>
  );
}

export function Empty({ icon: Icon, title, children }: { icon: LucideIcon; title: string; children?: ReactNode }) {
  return (
    <div className="empty">
      <Icon />
      <p className="strong">{title}</p>
      <div className="muted">{children}</div>
    </div>
  );
}

interface LoadedProps<T> {
  query: UseQueryResult<T> | UseInfiniteQueryResult<T>;
  /** Shown in place of an empty list. */
  empty?: ReactNode;
  children: (data: T) => ReactNode;
}

/** A failed refresh shows its error above the data that was last read. */
export function Loaded<T>({ query, empty, children }: LoadedProps<T>) {
  const { data } = query;
  return (
    <>
      <Problem error={query.error} retry={() => query.refetch()} />
      {query.isPending && <Loading />}
      {data !== undefined && (empty && Array.isArray(data) && !data.length ? empty : children(data))}
      {"hasNextPage" in query && query.hasNextPage && (
        <Button className="button more" busy={query.isFetchingNextPage} onClick={() => query.fetchNextPage()}>
          Show more
        </Button>
      )}
    </>
  );
}
