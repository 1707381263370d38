openapi: 3.0.3
info: {title: Shop, version: "1"}
servers: [{url: "/{version}", variables: {version: {default: v1}}}]
paths:
  /orders:
    get:
      operationId: listOrders
      parameters:
        - {name: country, in: query, schema: {enum: [NO, SE]}}
        - {name: since, in: query, schema: {type: string, default: 2024-01-01}}
        - {name: ids, in: query, explode: false, schema: {type: array, items: {type: integer}}}
        - {name: filter, in: query, style: deepObject, schema: {type: object}}
        - {name: more, in: query, schema: {type: object}}
        - {name: customerId, in: query, schema: {type: string}}
        - {name: X-Trace, in: header, schema: {type: string}}
        - {name: X-Key, in: header, required: true, schema: {type: string}}
    post:
      operationId: placeOrder
      summary: Places an order.
      requestBody: {content: {application/json: {schema: {$ref: "#/components/schemas/Order"}}}}
  /orders/{id}:
    parameters: [{$ref: "#/components/parameters/id"}]
    get: {}
    delete: {operationId: dropOrder}
    put:
      operationId: replaceOrder
      requestBody: {required: true, content: {application/json: {schema: {properties: {id: {type: string}}}}}}
  /orders/{id}/invoice:
    post:
      operationId: bill
      requestBody:
        content: {application/x-www-form-urlencoded: {schema: {properties: {to: {type: string}}}}}
    put:
      operationId: upload
      requestBody: {content: {multipart/form-data: {}}}
    get: {operationId: elsewhere, parameters: [{$ref: "other.yaml#/id"}]}
    patch: {operationId: sloppy, parameters: [{name: a, in: body}]}
components:
  parameters:
    id: {name: id, in: path, required: true, schema: {type: string}}
  schemas:
    Order:
      allOf:
        - {required: [id, amount], properties: {id: {type: string, readOnly: true}}}
        - properties:
            amount: {type: number, minimum: 0, exclusiveMinimum: true}
            note: {type: string, nullable: true}
            customer_id: {type: string}
            parts: {type: array, items: {$ref: "#/components/schemas/Part"}}
    Part:
      properties: {name: {type: string}, parts: {type: array, items: {$ref: "#/components/schemas/Part"}}}
