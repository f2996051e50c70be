"""Stands in for Nova: `nova_event_sink.py PORT` accepts events, and knows no server.

`GET /v2/events/ARQ` answers once that request's event has come.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT = int(sys.argv[1])
VERSION = {
    "id": "v2.1",
    "status": "CURRENT",
    "min_version": "2.1",
    "version": "2.104",
    "links": [{"rel": "self", "href": f"http://127.0.0.1:{PORT}/v2.1/"}],
}


ARRIVALS = {}


def arrival_of(arq):
    return ARRIVALS.setdefault(arq, threading.Event())


class Nova(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1
    events = 0

    def do_GET(self):
        if "/events/" in self.path:
            self.reply(200 if arrival_of(self.path.rpartition("/")[2]).wait(120) else 504, {})
        elif "/servers/" in self.path:
            self.reply(404, {"itemNotFound": {"message": f"There is no {self.path}"}})
        else:
            self.reply(200, {"version": VERSION, "versions": [VERSION], "events": Nova.events})

    def do_POST(self):
        events = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["events"]
        Nova.events += len(events)
        for event in events:
            arrival_of(event["tag"]).set()
        self.reply(200, {"events": [{**event, "code": 200} for event in events]})

    def reply(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_arguments):
        pass


ThreadingHTTPServer.request_queue_size = 128
server = ThreadingHTTPServer(("127.0.0.1", PORT), Nova)
print("Listening", flush=True)
server.serve_forever()
