import type { Agent } from "@proto/agent_pb";
import { AgentService, type AgentEntry } from "@proto/agents_pb";
import { refresh } from "@/api/queries";
import { useMe } from "@/api/session";
import { call } from "@/api/transport";
import { href } from "@/lib/route";
import { keyedStore } from "@/lib/store";

/** `etag` is that of the agent which the edits began from, so that saving never overwrites a colleague's work. */
type Edit = { agent: Agent; etag: string };

// Unsaved edits outlive the editor, so looking at another page loses nothing.
const edits = keyedStore<Edit>();
addEventListener("beforeunload", (event) => edits.size() && event.preventDefault());

/** Whatever acts on an agent calls `save` first, and so acts on what is on screen. It gives the etag. */
export function useEdits(entry: AgentEntry) {
  const me = useMe();
  const key = href(me.tenant, me.user, entry.name);
  const edit = edits.use().get(key);
  const setEdit = (next?: Edit) => edits.set(key, next);

  async function save() {
    if (!edit) return entry.etag;
    const { etag } = await call(AgentService.method.saveDraft, edit);
    await refresh();
    setEdit();
    return etag;
  }
  return { edit, setEdit, save };
}
