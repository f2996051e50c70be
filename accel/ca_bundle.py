"""The certificate authorities that accel trusts where its configuration names none."""

import os
import ssl


def system_bundle() -> str | None:
    """The file in which OpenSSL finds the system's authorities. SSL_CERT_FILE overrides it."""
    return ssl.get_default_verify_paths().cafile


def for_requests() -> str | None:
    """The `requests` library would use a list of its own, which lacks a site's authorities."""
    named = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    return named or system_bundle()
