"""The certificate authorities that accel trusts where its configuration names none."""

import os
import ssl


def system_bundle() -> str | None:
    """Return the file of the system's authorities, as OpenSSL finds it (see SSL_CERT_FILE)."""
    return ssl.get_default_verify_paths().cafile


def for_requests() -> str | None:
    """Return the bundle that `requests` should use: the environment's, or else the system's.

    By default it would use a list of its own, which lacks the operator's own authorities.
    """
    named = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    return named or system_bundle()
