import { FileText } from "lucide-react";
import type { Hit } from "@proto/message_pb";
import { plural } from "@/lib/format";
import { Badge, Fold } from "./layout";

export function Passage({ hit, label }: { hit: Hit; label?: string }) {
  const place = [hit.collection, hit.page && `page ${hit.page}`, hit.heading].filter(Boolean).join(" · ");
  return (
    <div className="passage">
      <div className="row">
        {label && <Badge tone="info">{label}</Badge>}
        <span className="strong">{hit.document}</span>
        <span className="muted small">{place}</span>
      </div>
      <blockquote>{hit.text}</blockquote>
    </div>
  );
}

export function Sources({ hits }: { hits: readonly Hit[] }) {
  if (!hits.length) return null;
  return (
    <Fold
      summary={
        <>
          <FileText /> {plural(hits.length, "source")}
        </>
      }
    >
      {hits.map((hit, index) => (
        <Passage key={index} hit={hit} label={String(index + 1)} />
      ))}
    </Fold>
  );
}
