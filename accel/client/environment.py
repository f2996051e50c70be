"""Finds the service's URL and credentials, in environment variables or `accel serve`'s files."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel import ca_bundle
from accel.client.errors import ApiError, ClientError, Unreachable

Credentials = Callable[[], Mapping[str, str]]
"""Gives the headers that identify the caller."""

NULL_HANDLER = logging.NullHandler()
NOT_TLS = "WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE"
"""What versions of OpenSSL say of a reply in plain HTTP."""
HUNG_UP = "http://.*(Connection reset|closed connection without response)"
"""What becomes of a plain request to a server that expects TLS."""


def tls_verify_setting() -> str | bool:
    """Return the `verify` argument for `requests`: a CA bundle's path, or True."""
    return os.environ.get("OS_CACERT") or ca_bundle.for_requests() or True


def default_state_dir() -> Path:
    """Return where `accel serve` keeps its state unless it is told otherwise."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "accel"


def token_credentials(token: str | None) -> Credentials:
    """Return credentials that send a token, or without one claim the admin role."""
    # Only the noauth strategy believes a role that the caller names.
    headers = {"X-Auth-Token": token} if token else {"X-Roles": "admin"}
    return lambda: headers


def uses_keystone() -> bool:
    """Return whether the environment selects Keystone: OS_AUTH_URL, and no ACCEL_TOKEN."""
    return bool(_getenv("OS_AUTH_URL")) and not _getenv("ACCEL_TOKEN")


def local_url() -> str:
    """Return the URL that `accel serve` left in the default state directory, or an empty one."""
    return _read_state_file("url")


def replaces_empty_token() -> bool:
    """Return whether ACCEL_TOKEN is set but empty, and `accel serve`'s admin token will be used."""
    is_empty = "ACCEL_TOKEN" in os.environ and not _getenv("ACCEL_TOKEN")
    return is_empty and not (uses_keystone() or _getenv("ACCEL_URL")) and bool(local_url())


def locate_service() -> tuple[str, Credentials]:
    """Return the service's URL and credentials, or raise Unreachable if none is configured."""
    url, token = _getenv("ACCEL_URL"), _getenv("ACCEL_TOKEN")
    if uses_keystone():
        return _locate_through_keystone(url)
    if url:
        return url, token_credentials(token)
    if url := local_url():
        return url, token_credentials(token or _read_state_file("token"))
    aside = "ACCEL_TOKEN rules out Keystone" if _getenv("OS_AUTH_URL") else "nor is OS_AUTH_URL"
    raise Unreachable(
        f"No service found: ACCEL_URL is not set, {aside}, and there is no `accel serve` "
        f"on {default_state_dir()}. Start one, or set ACCEL_URL and ACCEL_TOKEN."
    )


def advice_for(error: ClientError) -> str | None:
    """Say where the address or token behind an error came from, and what to do; or None."""
    if isinstance(error, ApiError) and error.status == 401:
        return _credentials_advice()
    if isinstance(error, Unreachable) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "If a private authority signed its certificate, set OS_CACERT to its CA bundle."
    if isinstance(error, Unreachable) and re.search(NOT_TLS, str(error)):
        return "It does not answer in TLS. Use http://, or turn on its [api] enable_ssl_api."
    if isinstance(error, Unreachable) and re.search(HUNG_UP, str(error)):
        return f"If the service has TLS, its address needs https://. {_address_advice() or ''}"
    if isinstance(error, Unreachable) or (
        isinstance(error, ApiError) and not error.code and error.status != 403
    ):
        return _address_advice()
    return None


def _address_advice() -> str | None:
    if uses_keystone():
        source = "ACCEL_URL" if _getenv("ACCEL_URL") else "its catalog's `accelerator` entry"
        return (
            f"Keystone's address is from OS_AUTH_URL, and accel's from {source}. "
            "Check them, and that both services run."
        )
    if _getenv("ACCEL_URL"):
        return "The address is from ACCEL_URL. Correct it, or start the service there."
    if local_url():
        return (
            f"The address is from {default_state_dir() / 'url'}, which an `accel serve` left. "
            "Start that again, or set ACCEL_URL and ACCEL_TOKEN."
        )
    return None


def _credentials_advice() -> str:
    if uses_keystone():
        return "The credentials are from the OS_* variables. Correct them, or set ACCEL_TOKEN."
    url = _getenv("ACCEL_URL") or local_url()
    remedy = (
        "Set ACCEL_TOKEN to the content of its [api] token_file, "
        "or of STATE_DIR/token for `accel serve`."
    )
    if _getenv("ACCEL_TOKEN"):
        renew = "A project's token may have expired or been revoked; an admin makes a new one."
        return f"{url} did not accept ACCEL_TOKEN. {remedy} {renew}"
    if _getenv("ACCEL_URL"):
        return f"{url} wants a token. {remedy}"
    return f"{url} did not accept {default_state_dir() / 'token'}. {remedy}"


def _getenv(name: str) -> str:
    return os.environ.get(name, "").strip()


def _read_state_file(name: str) -> str:
    """Return a file of the default state directory, or an empty string if it is missing."""
    file = default_state_dir() / name
    try:
        return file.read_text("utf-8-sig").strip()
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except (OSError, UnicodeError) as error:
        why = f"{file} cannot be read: {error}. Set ACCEL_URL and ACCEL_TOKEN instead."
        raise ClientError(why) from error


def glance_adapter() -> Any:
    """Return a keystoneauth adapter for Glance, logged in with the OS_* variables."""
    from keystoneauth1 import adapter

    keystone, plugin, url = _log_in("image", "")
    endpoint = url.rstrip("/").removesuffix("/v2")
    return adapter.Adapter(keystone, auth=plugin, endpoint_override=endpoint)


def _log_in(service_type: str, url: str) -> tuple[Any, Any, str]:
    """Log in with the OS_* variables, and return the session, its auth plugin and a URL.

    The URL is `url`, or if that is empty the catalog's for `service_type`.
    """
    from keystoneauth1 import loading, session

    if not _getenv("OS_AUTH_URL").lower().startswith(("http://", "https://")):
        raise ClientError("OS_AUTH_URL must start with http:// or https://.")
    # It logs what it then raises, and with no handler Python would print that too.
    logging.getLogger("keystoneauth").addHandler(NULL_HANDLER)
    with _translate_keystone_errors():
        loader: Any = loading.get_plugin_loader(os.environ.get("OS_AUTH_TYPE") or "password")
        plugin = loader.load_from_options_getter(lambda option: option.argparse_default)
        # A session that held the plugin would deadlock if version discovery got a 401.
        keystone = session.Session(timeout=30, verify=tls_verify_setting())
        if not (url or hasattr(plugin, "get_access")):
            raise ClientError("This OS_AUTH_TYPE has no catalog. Use another, or set ACCEL_URL.")
        url = url or plugin.get_access(keystone).service_catalog.url_for(
            service_type=service_type,
            interface=os.environ.get("OS_INTERFACE") or "public",
            region_name=os.environ.get("OS_REGION_NAME"),
        )
    return keystone, plugin, url


def _locate_through_keystone(url: str) -> tuple[str, Credentials]:
    keystone, plugin, url = _log_in("accelerator", url)

    def credentials() -> Mapping[str, str]:
        with _translate_keystone_errors():
            return plugin.get_headers(keystone) or {}

    return url, credentials


@contextmanager
def _translate_keystone_errors() -> Iterator[None]:
    """Turn keystoneauth's exceptions in the block into the client's."""
    from keystoneauth1 import exceptions

    where = f"Keystone at {_getenv('OS_AUTH_URL')}"
    try:
        yield
    except exceptions.Unauthorized as error:
        raise ApiError(f"{where}: {error}", 401, "unauthorized") from error
    except (exceptions.MissingAuthPlugin, exceptions.NotFound) as error:
        raise Unreachable(f"{where}: what answers there is not Keystone.") from error
    except (
        exceptions.ConnectionError,
        exceptions.DiscoveryFailure,
        exceptions.EndpointNotFound,
        exceptions.HttpServerError,
    ) as error:
        raise Unreachable(f"{where}: {error}") from error
    except exceptions.ClientException as error:
        raise ClientError(f"{where}: {error} (see the OS_* variables)") from error
