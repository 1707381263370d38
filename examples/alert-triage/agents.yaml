kind: Agent
name: classifier
instructions: Judge this alert. Look up the service's recent deploys. Errors that customers see are urgent.
tools: [oncall.recent_deploys]
output_schema:
  type: object
  properties:
    service: {type: string}
    urgent: {type: boolean}
    summary: {type: string}
  required: [service, urgent, summary]
  additionalProperties: false
---
kind: Agent
name: triage
strategy: graph
tools: [oncall.page]
graph:
  nodes:
    - {id: classify, member: classifier}
    - {id: page, tool: oncall.page, input: "{'service': output.service, 'summary': output.summary}"}
  edges:
    - {from: classify, to: page, when: output.urgent}
---
kind: Trigger
name: alerts
agent: triage
webhook: {secret: "${ALERT_SECRET}"}
