import { Search, SearchX } from "lucide-react";
import { useState } from "react";
import { RetrievalService } from "@proto/retrieval_pb";
import { useCollectionNames } from "@/api/names";
import { useRpc } from "@/api/queries";
import { useParam } from "@/lib/route";
import { Checkbox, SearchBox, Select } from "@/ui/fields";
import { Passage } from "@/ui/Passage";
import { Empty, Loaded, Notice } from "@/ui/states";

export function SearchTester({ user }: { user: string }) {
  const [query, setQuery] = useParam("query");
  const [collection, setCollection] = useParam("collection");
  const [rerank, setRerank] = useState(false);
  const asked = Boolean(query.trim());
  const search = useRpc(
    RetrievalService.method.search,
    asked ? { query, collection, user, rerank: rerank || undefined, limit: 10 } : null,
  );
  return (
    <>
      <div className="filters">
        <SearchBox label="Search documents" value={query} onChange={setQuery} />
        <Select
          label="Collection"
          options={[["", "All collections"], ...useCollectionNames()]}
          value={collection}
          onChange={setCollection}
        />
        <Checkbox label="Rerank" checked={rerank} onChange={setRerank} />
      </div>
      {asked ? (
        <Loaded query={search}>
          {({ hits, notices }) => (
            <div className="stack">
              {notices.map((notice) => (
                <Notice key={notice}>{notice}</Notice>
              ))}
              {hits.map((hit, index) => (
                <div key={index} className="card">
                  <Passage hit={hit} label={hit.score.toFixed(3)} />
                </div>
              ))}
              {!hits.length && <Empty icon={SearchX} title="Nothing found" />}
            </div>
          )}
        </Loaded>
      ) : (
        <Empty icon={Search} title="See what an agent would find">
          Ask a question to get the best passages, with their scores.
        </Empty>
      )}
    </>
  );
}
