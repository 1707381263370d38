config:
  tools:
    http:
      - {name: cancel_order, description: Cancels an order., url: "http://shop:8000/cancel", approval: none}
      - {name: refund, description: Pays an order back., url: "http://shop:8000/refund"}
