tools:
  grpc:
    - name: get_order
      description: Looks up one of the customer's orders.
      target: 127.0.0.1:9001
      method: shop.v1.Orders/GetOrder
      effect: read
      bind: {customer: user}
  http:
    - name: refund
      description: Pays back all or part of one of the customer's orders.
      url: http://127.0.0.1:9000/refunds
      input_schema:
        type: object
        properties:
          order_id: {type: string}
          euros: {type: number, exclusiveMinimum: 0}
        required: [order_id, euros]
        additionalProperties: false
      bind: {customer: user}
      approval: reviewer
      approval_when: args.euros > 100
