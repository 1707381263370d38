# A webhook brings feedback. A complaint becomes a task, once a person agrees; anything else ends at the first node.
kind: Agent
name: feedback-reader
instructions: Say whether this feedback is a complaint, and sum it up in one line.
strategy: single
output_schema:
  type: object
  properties:
    complaint: {type: boolean}
    summary: {type: string}
  required: [complaint, summary]
  additionalProperties: false
---
kind: Agent
name: feedback
description: Turns complaints into tasks.
strategy: graph
tools: [task_create]
graph:
  nodes:
    - {id: read, member: feedback-reader}
    - {id: file, tool: task_create, input: "{'title': output.summary}"}
  edges:
    - {from: read, to: file, when: output.complaint}
---
kind: Trigger
name: feedback
agent: feedback
user: support
webhook: {}
