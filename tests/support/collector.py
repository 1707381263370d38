"""An OTLP receiver on loopback."""

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = {}

    async def __aenter__(self):
        self._server = grpc.aio.server()
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self.env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "200"}
        await self._server.start()
        return self

    async def __aexit__(self, *_):
        await self._server.stop(None)

    async def Export(self, request, context):
        for batch in request.resource_spans:
            [name] = [each.value.string_value for each in batch.resource.attributes if each.key == "service.name"]
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                self.spans[span.span_id] = name.removeprefix("runyard-"), span
        return trace_service_pb2.ExportTraceServiceResponse()

    def edges(self, trace_id):
        spans = [(service, span) for service, span in self.spans.values() if span.trace_id.hex() == trace_id]
        pairs = {(self.spans.get(span.parent_span_id, [service])[0], service) for service, span in spans}
        return {(source, target) for source, target in pairs if source != target}
