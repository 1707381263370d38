"""Which published agents name a collection. They are the orchestrator's, so it is asked."""

from runyard.kit.errors import FailedPrecondition
from runyard.kit.identity import Caller
from runyard.kit.rpc.peers import Peers
from runyard.v1.agents_pb2 import ListAgentsRequest

MAX_NAMED = 20


async def agents_naming(peers: Peers, caller: Caller, collection: str) -> str:
    """Those that the caller may see, as words for a message."""
    names, request = [], ListAgentsRequest()
    try:
        while True:
            page = await peers.call(caller, peers.agents.ListAgents, request)
            names += [entry.name for entry in page.agents if collection in entry.published.context.collections]
            if not page.next_page_token:
                break
            request.page_token = page.next_page_token
    except FailedPrecondition as error:
        if error.reason != "NO_PEER":  # Without an orchestrator there are no agents.
            raise
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(map(repr, names[:MAX_NAMED])) + more
