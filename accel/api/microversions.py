"""Microversions. accel claims none that Cyborg has not defined."""

import re

import microversion_parse
import webob
from microversion_parse import Version

from accel.errors import NotAcceptable

HEADER = "OpenStack-API-Version"
SERVICE = "accelerator"

MINIMUM = Version(2, 0)
PROJECT_IN_PATCH = Version(2, 1)
DEVICE_STATUS = Version(2, 3)
MAXIMUM = DEVICE_STATUS


def requested_version(request: webob.Request) -> Version:
    """Return the microversion that a request asks for, or raise NotAcceptable."""
    text = request.headers.get(HEADER, "").strip()
    if " " in text:  # Cyborg also takes a version without the service's name.
        text = microversion_parse.get_version({HEADER: text}, SERVICE) or ""
    if not text:
        return MINIMUM
    if text.lower() == "latest":
        return MAXIMUM
    if re.fullmatch(r"[0-9]{1,4}\.[0-9]{1,4}", text):
        version = microversion_parse.parse_version_string(text)
        if MINIMUM <= version <= MAXIMUM:
            return version
    raise NotAcceptable(
        f"{HEADER}: {text!r} is not a version from {MINIMUM} to {MAXIMUM}, nor 'latest'."
    )


def response_headers(version: Version) -> dict[str, str]:
    return {
        HEADER: f"{SERVICE} {version}",
        "OpenStack-API-Minimum-Version": str(MINIMUM),
        "OpenStack-API-Maximum-Version": str(MAXIMUM),
        "Vary": HEADER,
    }
