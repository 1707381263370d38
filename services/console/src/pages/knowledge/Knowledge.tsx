import { useIsAdmin } from "@/api/session";
import { useParam, useRoute } from "@/lib/route";
import { SearchBox } from "@/ui/fields";
import { Page, Tabs } from "@/ui/layout";
import { Collections, Documents } from "./Collections";
import { Memories } from "./Memories";
import { SearchTester } from "./SearchTester";

export function Knowledge() {
  const admin = useIsAdmin();
  const [, collection, owner = ""] = useRoute().path;
  const [tab, setTab] = useParam("tab", "collections");
  const [user, setUser] = useParam("user");
  if (collection) return <Documents key={collection} collection={collection} owner={owner} />;
  const View = tab === "search" ? SearchTester : tab === "memories" ? Memories : Collections;
  return (
    <Page
      title="Knowledge"
      about="The documents that agents search and cite, and what they remember."
      actions={admin && <SearchBox label="Show another user" value={user} onChange={setUser} />}
    >
      <Tabs label="Knowledge" tabs={["collections", "search", "memories"]} value={tab} onChange={setTab} />
      <View user={user} />
    </Page>
  );
}
