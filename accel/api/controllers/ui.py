"""/ui: the page that draws the fleet, from the files in static/.

The style and the scripts are inlined as it is served. So it is one route, which works at any
prefix, and its Content-Security-Policy can name by their hashes the only scripts that may run.
"""

import base64
import functools
import hashlib
import html
import re
import shlex
from importlib import resources

import webob

from accel.api import auth
from accel.api.context import RequestContext
from accel.api.http.routing import route

LINK_PATTERNS = {
    "style": r'<link rel="stylesheet" href="([\w.]+)">',
    "script": r'<script src="([\w.]+)"></script>',
}
TOKEN_HINTS = "<!-- where to get a token -->"
PROXY_HEADERS = ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP")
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
        page, policy = _build_page()
        hints = (
            f"<dt>{html.escape(who)}</dt><dd><code>{html.escape(command)}</code></dd>"
            for who, command in _token_hints(ctx).items()
        )
        response = webob.Response(
            body=page.replace(TOKEN_HINTS, "".join(hints)).encode(errors="replace"),
            content_type="text/html",
            cache_control="private, no-cache",
        )
        response.headers.update(
            {
                "Content-Security-Policy": policy,
                "Referrer-Policy": "no-referrer",
                "X-Content-Type-Options": "nosniff",
            }
        )
        return response


def _token_hints(ctx: RequestContext) -> dict[str, str]:
    """Return the commands that give a token, each under a sentence that says whom it is for."""
    strategy = ctx.backend.strategy
    if not isinstance(strategy, auth.TokenAuth):
        return {"From Keystone, scoped to a project": "openstack token issue -f value -c id"}
    # Anyone can read this page, and a path may name an account.
    if _is_local(ctx.request):
        admin = {"The admin's token": f"cat {shlex.quote(str(strategy.token_file))}"}
    else:
        admin = {"The admin's token is on the API's host, in the file of": "[api] token_file"}
    return admin | {"An admin makes others with": "accel token create --project P --role manager"}


def _is_local(request: webob.Request) -> bool:
    """Return whether a browser on this machine asks, with no sign of a proxy in between.

    The Host header counts too: another site's name can resolve to loopback.
    """
    return (
        auth.is_loopback(request.remote_addr or "")
        and auth.is_loopback(request.domain.strip("[]"))
        and not request.script_name
        and not any(name in request.headers for name in PROXY_HEADERS)
    )


@functools.cache
def _build_page() -> tuple[str, str]:
    """Return the page with its style and scripts inlined, and its Content-Security-Policy."""
    page, policy = _read_static("index.html"), list(SECURITY_POLICY)
    for tag, pattern in LINK_PATTERNS.items():
        hashes = []
        for link in re.finditer(pattern, page):
            text = _read_static(link[1])
            page = page.replace(link[0], f"<{tag}>{text}</{tag}>")
            digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
            hashes.append(f"'sha256-{digest}'")
        policy.append(f"{tag}-src {' '.join(hashes)}")
    return page, "; ".join(policy)


def _read_static(name: str) -> str:
    return (resources.files("accel.api") / "static" / name).read_text("utf-8")
