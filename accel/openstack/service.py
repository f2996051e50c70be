"""Calls to another OpenStack service, with a timeout, and with its name in every failure."""

import copy
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import requests
from keystoneauth1 import adapter, exceptions, identity, loading
from oslo_config import cfg

from accel.conf.loading import bad_option, check_values
from accel.errors import Unavailable, escape_unprintable

TIMEOUT = 15
SERVICE_TYPES = {"placement": "placement", "nova": "compute", "glance": "image"}


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """Return keystoneauth's options for each service's section, with accel's defaults."""
    sections = []
    for section, service_type in SERVICE_TYPES.items():
        options = (
            loading.get_auth_common_conf_options()
            + loading.get_session_conf_options()
            + loading.get_adapter_conf_options(include_deprecated=False)
        )
        interfaces = ["internal", "public"]
        cfg.set_defaults(
            options, timeout=TIMEOUT, service_type=service_type, valid_interfaces=interfaces
        )
        sections.append((section, options))
    return sections


def register_options(conf: cfg.ConfigOpts) -> None:
    """Register and check the options of `[placement]`, `[nova]` and `[glance]`."""
    for section, options in list_opts():
        conf.register_opts(options, section)
        loading.register_auth_conf_options(conf, section)  # It follows auth_section.
    check_values(conf)


def has_credentials(conf: cfg.ConfigOpts, section: str) -> bool:
    return bool(conf[section].auth_type or conf[section].auth_section)


def check_status(
    reply: requests.Response, service: str, call: str, accepted: Collection[int]
) -> requests.Response:
    """Return the reply if it is a success or its status is `accepted`. Else raise Unavailable."""
    if reply.status_code >= 300 and reply.status_code not in accepted:
        said = escape_unprintable(" ".join(reply.text[:300].split()))
        raise Unavailable(f"{service} answered {reply.status_code} to {call}: {said}")
    return reply


def is_timeout(error: Exception) -> bool:
    """Return whether `Service.call` raised this because no answer came in time."""
    # keystoneauth raises ConnectTimeout for a slow reply too.
    return isinstance(error.__cause__, exceptions.ConnectTimeout)


class Service:
    """An authenticated session with the service of one section.

    `credentials` names another section to log in with. Nothing is sent before the first call, so
    accel starts while the service is down.
    """

    def __init__(self, conf: cfg.ConfigOpts, section: str, credentials: str | None = None) -> None:
        self.name = section.capitalize()
        credentials = credentials or section
        try:
            auth = loading.load_auth_from_conf_options(conf, credentials)
        except (exceptions.AuthPluginException, cfg.Error, ImportError) as error:
            raise bad_option(conf, credentials, "auth_type", str(error)) from error
        if not conf[section].timeout:
            raise bad_option(conf, section, "timeout", "every call needs a time limit")
        own_tls = any(conf[section][name] for name in ("cafile", "certfile", "insecure"))
        connection = section if own_tls else credentials
        self._session = loading.load_session_from_conf_options(conf, connection, auth=auth)
        self._session.timeout = conf[section].timeout
        self._adapter = loading.load_adapter_from_conf_options(conf, section, session=self._session)
        self._adapter.region_name = self._adapter.region_name or conf[credentials].region_name

    @property
    def region(self) -> str | None:
        return self._adapter.region_name

    def keystone(self) -> "Service | None":
        """Return Keystone's API, with the same credentials, or None if they are not Keystone's."""
        if not isinstance(self._session.auth, identity.BaseIdentityPlugin):
            return None
        other = copy.copy(self)
        other.name = "Keystone"
        other._adapter = adapter.Adapter(
            self._session,
            service_type="identity",
            version="3",
            interface=self._adapter.interface,
            region_name=self.region,
        )
        return other

    def call(
        self,
        method: str,
        path: str,
        *accepted: int,
        as_caller: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        **options: Any,
    ) -> requests.Response:
        """Send a request. Raise Unavailable unless it succeeds or its status is `accepted`.

        `as_caller` are the headers that authenticate a user, to use in place of accel's token.
        """
        try:
            self._session.get_auth_headers()
        except exceptions.ClientException as error:
            raise Unavailable(f"Keystone gave no token for {self.name}: {error}") from error
        try:
            endpoint = (self._adapter.get_endpoint() or "").rstrip("/")
            # Glance's paths have the version, which some catalogs put in the endpoint as well.
            if path.startswith("/v2/"):
                endpoint = re.sub(r"/v2(\.[0-9]+)?$", "", endpoint)
            reply: requests.Response = self._adapter.request(
                endpoint + path,
                method,
                headers={**(headers or {}), **(as_caller or {})},
                authenticated=not as_caller,
                raise_exc=False,
                **options,
            )
        except (exceptions.ClientException, requests.RequestException) as error:
            raise Unavailable(f"{self.name} is not available: {error}") from error
        return check_status(reply, self.name, f"{method} {path}", accepted)

    def json(self, reply: requests.Response, hook: Callable[[Any], Any] | None = None) -> Any:
        """Return a reply's JSON body, parsed with this object hook, or raise Unavailable."""
        try:
            return reply.json(object_hook=hook)
        except ValueError:
            raise Unavailable(f"{self.name} did not answer in JSON; check its endpoint.") from None
