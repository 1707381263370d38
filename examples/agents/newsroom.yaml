# Three kinds of team over the same members.
kind: Agent
name: writer
description: Writes a short, plain draft.
instructions: Write or rewrite the text that you are given, in plain words.
strategy: single
---
kind: Agent
name: editor
description: Tightens a text and corrects it.
instructions: Cut what is not needed, correct what is wrong, and give only the final text.
strategy: single
---
kind: Agent
name: article
description: Researches a subject, then writes and edits a piece on it.
strategy: sequential
members: [researcher, writer, editor]
---
kind: Agent
name: two-takes
description: Gets two answers at once and merges them.
strategy: parallel
members: [writer, assistant]
coordinator: editor
---
kind: Agent
name: newsroom
description: Decides who should work on a request.
instructions: Have every text edited before you give it out.
strategy: hierarchical
members: [article, writer, editor]
limits: {max_total_tokens: 200000}
