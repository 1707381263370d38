"""Stands in for a shop: orders over gRPC, and refunds over HTTP.

It pays every refund that it is sent, repeats included, so refunds.jsonl shows exactly what Runyard did.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
from grpc_reflection.v1alpha import reflection

messages, services = grpc.protos_and_services("orders.proto")

ORDERS = {
    ("ada", "A-1"): messages.Order(item="teapot", euros=40, days_since_delivery=3),
    ("bo", "B-2"): messages.Order(item="espresso machine", euros=450, days_since_delivery=5),
}


class Orders(services.OrdersServicer):
    def GetOrder(self, request, context):
        order = ORDERS.get((request.customer, request.order_id))
        return order or context.abort(grpc.StatusCode.NOT_FOUND, "This customer has no such order.")


class Refunds(BaseHTTPRequestHandler):
    def do_POST(self):
        refund = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        order = ORDERS.get((refund["customer"], refund["order_id"]))
        if not order or refund["euros"] > order.euros:
            return self.answer(422, "This customer has no such order, or paid less for it.")
        with Path("refunds.jsonl").open("a") as paid:
            print(json.dumps(refund), file=paid)
        if refund["euros"] > 100:
            time.sleep(45)  # The bank is slow to confirm, which leaves time to kill Runyard.
        return self.answer(200, "Paid.")

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor())
    services.add_OrdersServicer_to_server(Orders(), server)
    reflection.enable_server_reflection(["shop.v1.Orders", reflection.SERVICE_NAME], server)
    server.add_insecure_port("127.0.0.1:9001")
    server.start()
    ThreadingHTTPServer(("127.0.0.1", 9000), Refunds).serve_forever()
