"""Serves the application with cheroot."""

import threading
from wsgiref.types import WSGIApplication

from cheroot import wsgi
from cheroot.ssl.builtin import BuiltinSSLAdapter
from oslo_config import cfg

from accel.conf import loading

MAX_HEADERS = 64 * 1024


class Server:
    """It is listening once it has been made."""

    def __init__(self, conf: cfg.ConfigOpts, app: WSGIApplication) -> None:
        api = conf.api
        self._server = wsgi.Server(
            (api.host_ip, api.port),
            app,
            numthreads=api.threads,
            server_name="accel",
            request_queue_size=1024,
            reuse_port=api.api_workers > 1,
        )
        self._server.max_request_header_size = MAX_HEADERS
        self._server.keep_alive_conn_limit = 512
        if api.enable_ssl_api:
            self._server.ssl_adapter = _tls(conf)
        try:
            self._server.prepare()
        except OSError as error:
            why = f"cannot listen on {api.host_ip} port {api.port}: {error}"
            raise loading.bad_option(conf, "api", "port", why) from error
        host = f"[{api.host_ip}]" if ":" in api.host_ip else api.host_ip
        scheme = "https" if api.enable_ssl_api else "http"
        self.url = f"{scheme}://{host}:{self._server.bind_addr[1]}"
        self._thread = threading.Thread(target=self._server.serve, name="api", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.stop()
        self._thread.join()


def _tls(conf: cfg.ConfigOpts) -> BuiltinSSLAdapter:
    if not conf.ssl.cert_file:
        raise loading.bad_option(conf, "ssl", "cert_file", "[api] enable_ssl_api needs it")
    try:
        return BuiltinSSLAdapter(conf.ssl.cert_file, conf.ssl.key_file)
    except OSError as error:
        why = f"it cannot be loaded with key_file: {error}"
        raise loading.bad_option(conf, "ssl", "cert_file", why) from error
