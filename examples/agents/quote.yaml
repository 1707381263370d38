# A typed agent: JSON in, JSON out, with an example that `runyard agents test quote` runs.
kind: Agent
name: quote
description: Prices an order.
instructions: Work out the order's total with the calculator.
tools: [calculator]
input_schema:
  type: object
  properties:
    quantity: {type: integer, minimum: 1}
    unit_price: {type: number}
  required: [quantity, unit_price]
output_schema:
  type: object
  properties:
    total: {type: number}
  required: [total]
  additionalProperties: false
limits: {max_steps: 5}
examples:
  - name: a dozen
    input: {quantity: 12, unit_price: 3.5}
    contains: ["42"]
    tools_called: [calculator]
