"""Authentication: the noauth, token and keystone strategies, which identify the caller."""

import functools
import hmac
import ipaddress
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import webob
from oslo_config import cfg
from oslo_context.context import RequestContext
from oslo_log import log

from accel.api import error_replies, keystone_cache
from accel.conf import loading
from accel.errors import Invalid, Unauthorized, Unavailable
from accel.ledger.projects import tokens
from accel.ledger.transaction import Ledger
from accel.openstack.service import TIMEOUT

LOG = log.getLogger(__name__)

# Keystone's own order: each role implies the ones after it.
ROLE_HIERARCHY = ("admin", "manager", "member", "reader")


@dataclass(frozen=True)
class Identity:
    """An authenticated caller."""

    user_id: str | None
    project_id: str | None
    roles: tuple[str, ...]
    has_service_token: bool
    system_scope: str | None = None
    domain_id: str | None = None
    is_stored_token: bool = False
    """Its token is in the ledger, and so may be revoked while the request waits."""
    expires_at: datetime | None = None
    """When that token expires."""

    def oslo_context(self, **options: Any) -> RequestContext:
        """Build oslo's context for this caller. By default the thread's log lines then use it."""
        return RequestContext(
            user_id=self.user_id,
            project_id=self.project_id,
            domain_id=self.domain_id,
            system_scope=self.system_scope,
            roles=list(self.roles),
            is_admin="admin" in self.roles,
            **options,
        )


class AuthStrategy(Protocol):
    """A way to authenticate. `identify` raises Unauthorized if the credentials are bad."""

    name: str

    def identify(self, request: webob.Request) -> Identity: ...


class NoAuth:
    """Believes the identity headers of any caller on loopback. It is for development."""

    name = "noauth"

    def identify(self, request: webob.Request) -> Identity:
        # The address to listen on is checked at start, but another WSGI server chooses its own.
        if request.remote_addr and not is_loopback(request.remote_addr):
            raise Unauthorized("The noauth strategy serves only loopback.")
        roles = _with_implied_roles(*_parse_roles(request, "X-Roles"))
        return _identity_from_headers(request, roles, ["service"])


class TokenAuth:
    """Accepts the secret in [api] token_file, which has every role, and the ledger's tokens."""

    name = "token"

    def __init__(self, conf: cfg.ConfigOpts, ledger: Ledger | None = None) -> None:
        self._ledger = ledger
        if not conf.api.token_file:
            raise loading.bad_option(conf, "api", "token_file", "the token strategy needs it")
        self.token_file = Path(conf.api.token_file).absolute()
        try:
            self._secret = self.token_file.read_text("utf-8-sig").strip().encode()
        except (OSError, UnicodeError) as error:
            raise loading.bad_option(conf, "api", "token_file", str(error)) from error
        if not self._secret:
            raise loading.bad_option(conf, "api", "token_file", "the file is empty")

    def identify(self, request: webob.Request) -> Identity:
        identity = self._identify_header(request, "X-Auth-Token")
        if identity.is_stored_token and request.headers.get("X-Service-Token"):
            service = self._identify_header(request, "X-Service-Token")
            return replace(identity, has_service_token="service" in service.roles)
        return identity

    def _identify_header(self, request: webob.Request, header: str) -> Identity:
        """Identify the token in one header. Only what looks like a stored one is looked up."""
        given = request.headers.get(header, "")
        if hmac.compare_digest(given.encode("latin-1", "replace"), self._secret):
            return Identity("local", "local", (*ROLE_HIERARCHY, "service"), has_service_token=True)
        if not (self._ledger and tokens.TEXT.fullmatch(given)):
            raise Unauthorized(f"{header} is missing, or is not a token of this service.")
        token = self._ledger.read(tokens.verify, given, header)
        return Identity(
            token.uuid,
            token.project_id,
            _with_implied_roles(token.role),
            has_service_token=False,
            is_stored_token=True,
            expires_at=token.expires_at,
        )


class KeystoneAuth:
    """Reads the identity headers that keystonemiddleware sets; it removes a caller's own."""

    name = "keystone"

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._conf = conf

    def protect(self, app: WSGIApplication, public: Iterable[str]) -> WSGIApplication:
        """Wrap `app` in keystonemiddleware, except for the `public` paths.

        Raise BadConfiguration now for options that would otherwise fail at the first request.
        """
        from keystoneauth1.exceptions import AuthPluginException, SSLError
        from keystonemiddleware import auth_token
        from keystonemiddleware.exceptions import ConfigurationError

        conf, open_paths = self._conf, {path.rstrip("/") for path in public}
        # By default the middleware would wait for Keystone for ever.
        for _, options in auth_token.list_opts():
            conf.register_opts(options, "keystone_authtoken")
        conf.set_default("http_connect_timeout", TIMEOUT, "keystone_authtoken")
        keystone_cache.enforce_tls(conf)
        try:
            guarded = auth_token.AuthProtocol(app, {"oslo_config_config": conf})
        except (AuthPluginException, ImportError) as error:
            why = " ".join(str(error).split())
            raise loading.bad_option(conf, "keystone_authtoken", "auth_type", why) from error
        except ConfigurationError as error:
            option = "memcache_security_strategy"
            raise loading.bad_option(conf, "keystone_authtoken", option, str(error)) from error
        except OSError as error:
            why = f"the files that memcache_tls_* name cannot be used: {error}"
            option = "memcache_tls_enabled"
            raise loading.bad_option(conf, "keystone_authtoken", option, why) from error
        loading.check_values(conf)
        keystone_cache.check_loads(conf, guarded)
        if not (conf.keystone_authtoken.auth_type or conf.keystone_authtoken.auth_section):
            why = "it is not set; fill in the section, or choose another [api] auth_strategy"
            raise loading.bad_option(conf, "keystone_authtoken", "auth_type", why)

        def application(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
            is_public = environ.get("PATH_INFO", "").rstrip("/") in open_paths
            try:
                return (app if is_public else guarded)(environ, start)
            except SSLError as error:
                LOG.error("Keystone is not trusted; see [keystone_authtoken] cafile: %s", error)
                why = "accel cannot make a trusted connection to Keystone; its log has the cause."
                return error_replies.error_response(Unavailable(why))(environ, start)  # type: ignore[no-any-return]

        return application

    def identify(self, request: webob.Request) -> Identity:
        if request.headers.get("X-Identity-Status") != "Confirmed":
            raise Unauthorized("X-Auth-Token is missing or invalid.")
        confirmed = request.headers.get("X-Service-Identity-Status") == "Confirmed"
        accepted = self._conf.keystone_authtoken.service_token_roles if confirmed else []
        identity = _identity_from_headers(request, _parse_roles(request, "X-Roles"), accepted)
        if not (identity.project_id or identity.system_scope or identity.domain_id):
            raise Unauthorized("X-Auth-Token is unscoped; scope it to a project.")
        return identity


def load_strategy(conf: cfg.ConfigOpts, ledger: Ledger | None = None) -> AuthStrategy:
    """Build the strategy that [api] auth_strategy names."""
    if conf.api.auth_strategy == "noauth":
        if not is_loopback(conf.api.host_ip):
            why = "the noauth strategy believes any caller, so it listens only on loopback"
            raise loading.bad_option(conf, "api", "host_ip", why)
        return NoAuth()
    return TokenAuth(conf, ledger) if conf.api.auth_strategy == "token" else KeystoneAuth(conf)


def accept_bearer_token(paths: Collection[str], app: WSGIApplication) -> WSGIApplication:
    """Wrap `app` so that, on these paths, `Authorization: Bearer` stands for X-Auth-Token.

    Prometheus's OAuth2 client, and its releases before 2.55, send only a bearer token.
    """

    def application(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if environ.get("PATH_INFO", "").rstrip("/") in paths:
            scheme, _, token = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
            if scheme.lower() == "bearer":
                environ.setdefault("HTTP_X_AUTH_TOKEN", token.strip())
        return app(environ, start)

    return application


@functools.lru_cache(16)
def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _identity_from_headers(
    request: webob.Request, roles: tuple[str, ...], service_roles: Iterable[str]
) -> Identity:
    """Build an Identity. It has a service token if X-Service-Roles has a `service_roles` one."""
    accepted = {role.lower() for role in service_roles}
    return Identity(
        user_id=_checked_header(request, "X-User-Id"),
        project_id=_checked_header(request, "X-Project-Id"),
        roles=roles,
        has_service_token=not accepted.isdisjoint(_parse_roles(request, "X-Service-Roles")),
        system_scope=_checked_header(request, "OpenStack-System-Scope"),
        domain_id=_checked_header(request, "X-Domain-Id"),
    )


def _with_implied_roles(*roles: str) -> tuple[str, ...]:
    implied = (r for n, r in enumerate(ROLE_HIERARCHY) if set(roles) & set(ROLE_HIERARCHY[:n]))
    return (*roles, *implied)


def _parse_roles(request: webob.Request, header: str) -> tuple[str, ...]:
    names = (request.headers.get(header) or "").lower().split(",")
    return tuple(name.strip() for name in names if name.strip())


def _checked_header(request: webob.Request, name: str) -> str | None:
    """Return a header, or None if it is empty; raise Invalid unless it is short, plain ASCII."""
    value: str | None = request.headers.get(name)
    if value and not (len(value) <= 255 and value.isascii() and value.isprintable()):
        raise Invalid(f"{name}: the header must be printable ASCII, of 255 characters at most.")
    return value or None
