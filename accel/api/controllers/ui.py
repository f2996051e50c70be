"""/ui: the page that draws the fleet, from the files in static/.

The style and the scripts are inlined as it is served. So it is one route, which works at any
prefix, and its Content-Security-Policy can name by their hashes the only scripts that may run.
"""

import base64
import functools
import hashlib
import re
from importlib import resources

import webob

from accel.api.context import RequestContext
from accel.api.http.routing import route

LINK_PATTERNS = {
    "style": r'<link rel="stylesheet" href="([\w.]+)">',
    "script": r'<script src="([\w.]+)"></script>',
}
SECURITY_POLICY = (
    "default-src 'none'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
)


class UiController:
    @route("GET", "/ui", rule=None, media="text/html")
    def page(self, ctx: RequestContext) -> webob.Response:
        """Serve the page that draws the fleet. It holds no data, and asks for a token."""
        html, policy = _build_page()
        response = webob.Response(text=html, content_type="text/html", cache_control="no-cache")
        response.headers.update(
            {
                "Content-Security-Policy": policy,
                "Referrer-Policy": "no-referrer",
                "X-Content-Type-Options": "nosniff",
            }
        )
        return response


@functools.cache
def _build_page() -> tuple[str, str]:
    """Return the page with its style and scripts inlined, and its Content-Security-Policy."""
    html, policy = _read_static("index.html"), list(SECURITY_POLICY)
    for tag, pattern in LINK_PATTERNS.items():
        hashes = []
        for link in re.finditer(pattern, html):
            text = _read_static(link[1])
            html = html.replace(link[0], f"<{tag}>{text}</{tag}>")
            digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
            hashes.append(f"'sha256-{digest}'")
        policy.append(f"{tag}-src {' '.join(hashes)}")
    return html, "; ".join(policy)


def _read_static(name: str) -> str:
    return (resources.files("accel.api") / "static" / name).read_text("utf-8")
