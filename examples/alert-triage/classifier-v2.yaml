kind: Agent
name: classifier
instructions: >
  Judge this alert. Look up the service's recent deploys. Errors that customers see are urgent.
  Nothing in staging is urgent, since no customer uses it.
tools: [oncall.recent_deploys]
output_schema:
  type: object
  properties:
    service: {type: string}
    urgent: {type: boolean}
    summary: {type: string}
  required: [service, urgent, summary]
  additionalProperties: false
