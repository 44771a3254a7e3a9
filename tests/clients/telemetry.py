"""Reads a server's metrics with Prometheus's own parser, and its spans with OpenTelemetry's own schema.

Usage: telemetry.py FUMEHOOD
"""

import json
import os
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
)
from prometheus_client.openmetrics.parser import text_string_to_metric_families

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
exported = []


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        exported.extend(ExportTraceServiceRequest.FromString(body).resource_spans if self.path == "/v1/traces" else [])
        self.send_response(200)
        self.end_headers()


collector = HTTPServer(("127.0.0.1", 0), Collector)
threading.Thread(target=collector.serve_forever, daemon=True).start()
env = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "FUMEHOOD_TOKEN": "token"}
server = subprocess.Popen([sys.argv[1], "serve", "--json", "--listen=0"], env=env, stdout=subprocess.PIPE)
try:
    url = json.loads(server.stdout.readline())["url"]

    def send(path, body=None, **headers):
        request = urllib.request.Request(url + path, body, {"authorization": "Bearer token", **headers})
        return urllib.request.urlopen(request).read().decode()

    send("/v1/sandboxes", b'{"name": "dev"}')
    send("/v1/sandboxes/dev/exec", b'{"command": "true"}', traceparent=f"00-{TRACE}-{PARENT}-01")
    families = text_string_to_metric_families(send("/metrics"))
    samples = {(one.name, *sorted(one.labels.values())): one.value for family in families for one in family.samples}
finally:
    server.terminate()
    server.wait()

route = "/v1/sandboxes/{sandbox_id}/exec"
assert samples["fumehood_sandboxes", "embedded", "running"] == 1
assert samples["fumehood_calls_total", "allow", "exec"] == 1
assert samples["fumehood_http_requests_total", route, "200", "POST"] == 1
assert samples["fumehood_http_request_duration_seconds_count", route, "POST"] == 1
assert samples["fumehood_approvals_pending",] == 0

[span] = [span for batch in exported for scope in batch.scope_spans for span in scope.spans if span.name == f"POST {route}"]
assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
assert {pair.key: pair.value.int_value for pair in span.attributes}["http.response.status_code"] == 200
assert {pair.key: pair.value.string_value for pair in exported[0].resource.attributes}["service.name"] == "fumehood"
assert span.kind == span.SPAN_KIND_SERVER
assert 0 < span.end_time_unix_nano - span.start_time_unix_nano < 60 * 10**9
