"""A loopback HTTP server that stands in for another service, to make it misbehave."""

import threading

import webob.dec
from cheroot import wsgi
from cheroot.ssl.builtin import BuiltinSSLAdapter


class StandIn:
    """`answer` takes a request and gives a status and a JSON body, or a whole response."""

    def __init__(self, answer, certificate=None):
        self.answer = answer
        self.requests = []
        self._server = wsgi.Server(("127.0.0.1", 0), webob.dec.wsgify(self._serve), numthreads=4)
        self._server.expiration_interval = 0.05  # Stopping waits this long.
        if certificate:
            self._server.ssl_adapter = BuiltinSSLAdapter(*certificate)
        self._server.prepare()
        origin = "https://localhost" if certificate else "http://127.0.0.1"
        self.url = f"{origin}:{self._server.bind_addr[1]}"
        self._thread = threading.Thread(target=self._server.serve)
        self._thread.start()

    def _serve(self, request):
        self.requests.append(request.copy())
        answer = self.answer(self.requests[-1])
        if isinstance(answer, webob.Response):
            return answer
        status, body = answer
        return webob.Response(status=status, json_body=body)

    def section(self, name):
        return f"[{name}]\nauth_type = none\nendpoint_override = {self.url}\n"

    def close(self):
        self._server.stop()
        self._thread.join()
