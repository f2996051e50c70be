"""Has a database's driver check the server's certificate.

Left alone, the drivers accept any certificate for most URLs that ask for TLS.
"""

import os
import ssl
from typing import Any

import sqlalchemy as sa
from oslo_utils.strutils import bool_from_string

from accel import ca_bundle

MYSQL_CLIENT_SSL = 1 << 11
MYSQL_TLS_ERROR = 2026


def check_certificates(url: sa.URL, connect_args: dict[str, Any]) -> sa.URL:
    """Return the URL, and add to `connect_args`, so that the driver verifies the server.

    TLS is used if the URL has any TLS parameter. Only an explicit one turns a check off.
    """
    given = {name: values[-1] for name, values in url.normalized_query.items()}
    tls = {name: value for name, value in given.items() if name.startswith("ssl")}
    if url.get_backend_name() == "postgresql":
        return url.update_query_dict(_postgresql_parameters(tls))
    if not tls:
        return url
    if url.get_driver_name() == "pymysql":
        context = _mysql_context(tls)
        connect_args.update({"ssl": context} if context else {"ssl_disabled": True})
        return url.difference_update_query(tls)
    if url.get_driver_name() == "mysqldb":
        return url.update_query_dict({"ssl_mode": tls.get("ssl_mode", "VERIFY_IDENTITY")})
    return url


def refuse_plain_connections(engine: sa.Engine, connect_args: dict[str, Any]) -> None:
    """If PyMySQL was given a TLS context, fail when the server offers no TLS.

    Before 1.2, PyMySQL would go on without it.
    """

    def require_tls(connection: Any, _record: object) -> None:
        if not connection.server_capabilities & MYSQL_CLIENT_SSL:
            why = "SSL is required but the server doesn't support it"
            raise engine.dialect.loaded_dbapi.OperationalError(MYSQL_TLS_ERROR, why)

    if "ssl" in connect_args:
        sa.event.listen(engine, "connect", require_tls, insert=True)


def _postgresql_parameters(tls: dict[str, str]) -> dict[str, str]:
    """Return the URL parameters that make libpq verify the server, if TLS is asked for."""
    mode = tls.get("sslmode") or os.environ.get("PGSSLMODE") or (tls and "require")
    if mode not in ("require", "verify-full"):
        return {}
    named = tls.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    if named or os.path.exists(os.path.expanduser("~/.postgresql/root.crt")):
        return {"sslmode": "verify-full"}
    # The word `system` needs libpq 16, and misses in a wheel that brings its own OpenSSL.
    return {"sslmode": "verify-full", "sslrootcert": ca_bundle.system_bundle() or "system"}


def _mysql_context(tls: dict[str, str]) -> ssl.SSLContext | None:
    """Return the TLS context that the URL's parameters describe, or None if they turn TLS off."""

    def flag(name: str, default: bool = True) -> bool:
        return bool(bool_from_string(tls.get(name, default), strict=True))

    if not flag("ssl") or flag("ssl_disabled", False):
        return None
    try:
        context = ssl.create_default_context(cafile=tls.get("ssl_ca"), capath=tls.get("ssl_capath"))
        if "ssl_cert" in tls:
            password = tls.get("ssl_key_password")
            context.load_cert_chain(tls["ssl_cert"], tls.get("ssl_key"), password)
        if "ssl_cipher" in tls:
            context.set_ciphers(tls["ssl_cipher"])
    except OSError as error:
        raise ValueError(f"its TLS files or ciphers cannot be used: {error}") from error
    # As PyMySQL does: MySQL's own certificates fail the strict checks of Python 3.13.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    checked = flag("ssl_verify_cert")
    context.check_hostname = checked and flag("ssl_check_hostname") and flag("ssl_verify_identity")
    context.verify_mode = ssl.CERT_REQUIRED if checked else ssl.CERT_NONE
    return context
