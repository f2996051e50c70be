"""Chooses the driver for a database server, and has it check the server's certificate.

Left alone, the drivers accept any certificate for most URLs that ask for TLS.
"""

import os
import ssl
from typing import Any

import sqlalchemy as sa
from oslo_utils.strutils import bool_from_string

from accel import ca_bundle

# SQLAlchemy's own defaults are not in accel's extras, and differ between its versions.
DEFAULT_DRIVERS = {"mysql": "pymysql", "mariadb": "pymysql", "postgresql": "psycopg"}
MYSQL_CLIENT_SSL = 1 << 11
MYSQL_TLS_ERROR = 2026


def create_engine(url: sa.URL, **arguments: Any) -> sa.Engine:
    """TLS is used if the URL has any TLS parameter. Only an explicit one turns a check off."""
    given = {name: values[-1] for name, values in url.normalized_query.items()}
    tls = {name: value for name, value in given.items() if name.startswith("ssl")}
    driver, context = url.get_driver_name(), None
    if url.get_backend_name() == "postgresql":
        url = url.update_query_dict(_postgresql_parameters(tls))
    elif driver == "pymysql":
        url, context = url.difference_update_query(tls), _mysql_context(tls)
        added = {"ssl": context} if context else {"ssl_disabled": True} if tls else {}
        arguments["connect_args"] = {**arguments.get("connect_args", {}), **added}
    elif driver == "mysqldb" and tls:
        url = url.update_query_dict({"ssl_mode": tls.get("ssl_mode", "VERIFY_IDENTITY")})
    engine = sa.create_engine(url, **arguments)

    def require_tls(connection: Any, _record: object) -> None:
        """Before 1.2, PyMySQL goes on without TLS if the server does not offer it."""
        if not connection.server_capabilities & MYSQL_CLIENT_SSL:
            why = "SSL is required but the server doesn't support it"
            raise engine.dialect.loaded_dbapi.OperationalError(MYSQL_TLS_ERROR, why)

    if context:
        sa.event.listen(engine, "connect", require_tls, insert=True)
    return engine


def with_default_driver(url: sa.URL) -> sa.URL:
    driver = DEFAULT_DRIVERS.get(url.drivername)
    return url.set(drivername=f"{url.drivername}+{driver}") if driver else url


def _postgresql_parameters(tls: dict[str, str]) -> dict[str, str]:
    mode = tls.get("sslmode") or os.environ.get("PGSSLMODE") or (tls and "require")
    if mode not in ("require", "verify-full"):
        return {}
    named = tls.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    if named or os.path.exists(os.path.expanduser("~/.postgresql/root.crt")):
        return {"sslmode": "verify-full"}
    # The word `system` needs libpq 16, and misses in a wheel that brings its own OpenSSL.
    return {"sslmode": "verify-full", "sslrootcert": ca_bundle.system_bundle() or "system"}


def _mysql_context(tls: dict[str, str]) -> ssl.SSLContext | None:
    def flag(name: str, default: bool = True) -> bool:
        return bool(bool_from_string(tls.get(name, default), strict=True))

    if not tls or not flag("ssl") or flag("ssl_disabled", False):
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
