"""The step that gathers an agent's history, memories and documents."""

import re
from collections.abc import Sequence

from runyard.ext.turns import references_only
from runyard.ext.writes import told
from runyard.kit.messages import copy_into
from runyard.orchestrator.steps.attempts import named_collections
from runyard.orchestrator.steps.base import OneEntryStep
from runyard.orchestrator.steps.cuts import SUMMARY
from runyard.orchestrator.steps.history import History
from runyard.orchestrator.steps.texts import piece_of
from runyard.v1.agent_pb2 import ContextOptions
from runyard.v1.log_pb2 import LogEntry
from runyard.v1.memory_pb2 import Memory, SearchMemoriesRequest
from runyard.v1.message_pb2 import SPEAKER_USER, Message, Reference
from runyard.v1.retrieval_pb2 import SearchRequest, SearchResponse
from runyard.v1.run_pb2 import ContextAssembled, RunEvent

MAX_QUERY_LENGTH = 2000
# An embedding model reads little more than this of a text, and a message names its subject early.
FOLLOWED_MESSAGES, FOLLOWED_BYTES = 6, 300
WORD_INSIDE_A_SENTENCE = re.compile(r"(?<=[\w,] )\w[\w-]+")


class ContextStep(OneEntryStep):
    """Its messages are the earlier turns, any note of the run's writes, and last one with all that was retrieved."""

    def apply(self, entry: LogEntry) -> None:
        super().apply(entry)
        self.means.totals.citations.add(entry.event.context_assembled.sources)

    async def assemble(self, options: ContextOptions, query: str, history: History | None = None) -> None:
        """Without a `history` it is a strategy's own search."""
        means, query, earlier = self.means, query[:MAX_QUERY_LENGTH].strip(), history or History()
        context = [] if options.query else _followed(earlier.messages, query)
        memories: list[Memory] = []
        found = SearchResponse()

        async def recall() -> None:
            request = SearchMemoriesRequest(query=query, context=context, redact_pii=means.options.redact_pii)
            memories.extend((await means.call(means.peers.memory.SearchMemories, request)).memories)

        async def search() -> None:
            request = SearchRequest(query=query, context=context, collections=named_collections(options.collections))
            request.redact_pii, request.prefer_shared = means.options.redact_pii, not means.options.context.collections
            found.CopyFrom(await means.call(means.peers.retrieval.Search, request))

        lookups = ((recall, options.use_memory), (search, options.collections))
        await means.run.branches.gather(*(lookup() for lookup, wanted in lookups if wanted and query))
        references = [Reference(label=SUMMARY, text=earlier.summary)] if earlier.summary else []
        for memory in memories:
            saved = f"saved {memory.create_time.ToDatetime():%Y-%m-%d %H:%M} UTC"
            references.append(Reference(label="memory", source=saved, text=memory.text))
        references += means.totals.citations.add(found.hits)
        messages = list(earlier.messages)
        # An agent that starts after others have written must know of it.
        if history and (writes := told(means.totals.writes.values())):
            messages.append(references_only([Reference(label="writes", source="earlier in this run", text=writes)]))
        assembled = ContextAssembled(history_messages=len(earlier.messages), memories=len(memories), sources=found.hits)
        assembled.notices.extend([*earlier.notices, *found.notices])
        entry = LogEntry(event=RunEvent(context_assembled=assembled), writes=earlier.writes, position=earlier.position)
        copy_into(entry.messages, [*messages, references_only(references)])
        self.record(entry)


def _followed(history: Sequence[Message], query: str) -> list[str]:
    """What a question may take for granted: the user's last messages, the last of both sides, and the last names."""
    said = [(message.speaker, text) for message in history for part in message.parts if (text := part.text.strip())]
    if not said:
        return []
    latest = [piece_of(text, FOLLOWED_BYTES) for _, text in said[-FOLLOWED_MESSAGES:]]
    asked = [text for speaker, text in said if speaker == SPEAKER_USER][-FOLLOWED_MESSAGES // 2 :]
    questions = [piece_of(text, FOLLOWED_BYTES) for text in (*asked, query)]
    names = next(filter(None, map(_names_in, [query, *reversed(latest)])), "")
    return ["\n".join(questions), "\n".join(latest), *([f"{names} {questions[-1]}"] if names else [])]


def _names_in(text: str) -> str:
    """Words with a capital that opens no sentence."""
    return " ".join(word for word in WORD_INSIDE_A_SENTENCE.findall(text) if word != word.lower())
