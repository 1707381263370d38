kind: Agent
name: support
description: Answers from the shop's handbook, with sources.
instructions: Answer the question in one sentence, using the references.
strategy: single
model_settings: {max_output_tokens: 200}
context: {collections: [handbook]}
examples:
  - name: returns
    input: How many days do I have to return a bike?
    contains: ["30"]
---
kind: Agent
name: accountant
description: Does sums with the calculator.
tools: [calculator]
model_settings: {max_output_tokens: 200}
examples:
  - name: product
    input: Use the calculator to work out 1234 * 5678.
    tools_called: [calculator]
---
kind: Agent
name: follow-up
description: Answers a customer, then files a task for the workshop once a person approves.
strategy: graph
members: [support]
tools: [task_create]
graph:
  nodes:
    - {id: answer, member: support}
    - {id: file, tool: task_create, input: '{"title": "Call the customer back", "description": string(output)}'}
  edges:
    - {from: answer, to: file}
