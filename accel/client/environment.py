"""Finds the service, and the credentials for it."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from accel.client.errors import ClientError

Credentials = Callable[[], Mapping[str, str]]
"""Gives the headers that identify the caller."""


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "accel"


def with_token(token: str | None) -> Credentials:
    # Only the noauth strategy believes a role that the caller names.
    headers = {"X-Auth-Token": token} if token else {"X-Roles": "admin"}
    return lambda: headers


def locate() -> tuple[str, Credentials]:
    url, token = (os.environ.get(name, "").strip() for name in ("ACCEL_URL", "ACCEL_TOKEN"))
    if not token and os.environ.get("OS_AUTH_URL"):
        return _through_keystone(url)
    if url:
        return url, with_token(token)
    directory = default_state_dir()
    try:
        url, own = ((directory / name).read_text("utf-8-sig").strip() for name in ("url", "token"))
    except OSError:
        raise ClientError(
            "No service found: ACCEL_URL and OS_AUTH_URL are not set, and no `accel serve` "
            f"is running on {directory}. Start one, or set ACCEL_URL and ACCEL_TOKEN."
        ) from None
    return url, with_token(token or own)


def glance() -> Any:
    """A keystoneauth adapter for Glance, as the user of the OS_* variables."""
    from keystoneauth1 import adapter

    keystone, url = _log_in("image", "")
    return adapter.Adapter(keystone, endpoint_override=url.rstrip("/").removesuffix("/v2"))


def _log_in(service_type: str, url: str) -> tuple[Any, str]:
    """A session, and `url` or else the catalog's."""
    from keystoneauth1 import exceptions, loading, session

    try:
        loader: Any = loading.get_plugin_loader(os.environ.get("OS_AUTH_TYPE") or "password")
        plugin = loader.load_from_options_getter(lambda option: option.argparse_default)
        keystone = session.Session(plugin, timeout=30, verify=os.environ.get("OS_CACERT") or True)
        url = url or plugin.get_access(keystone).service_catalog.url_for(
            service_type=service_type,
            interface=os.environ.get("OS_INTERFACE") or "public",
            region_name=os.environ.get("OS_REGION_NAME"),
        )
    except exceptions.ClientException as error:
        raise ClientError(f"Keystone at {os.environ['OS_AUTH_URL']}: {error}") from error
    return keystone, url


def _through_keystone(url: str) -> tuple[str, Credentials]:
    from keystoneauth1 import exceptions

    keystone, url = _log_in("accelerator", url)

    def credentials() -> Mapping[str, str]:
        try:
            return keystone.get_auth_headers() or {}
        except exceptions.ClientException as error:
            raise ClientError(f"Keystone at {os.environ['OS_AUTH_URL']}: {error}") from error

    return url, credentials
