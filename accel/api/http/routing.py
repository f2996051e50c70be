"""Routes. Each names its policy rule, and its annotations are its request models."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import NoneType
from typing import Any, TypeAlias, get_type_hints

import pecan
import pydantic_core
import webob
import webob.exc
from pecan import jsonify
from pydantic import TypeAdapter, ValidationError

from accel.api.context import Backend, Json, RequestContext
from accel.api.error_replies import ReplyHook
from accel.api.request_fields import Query
from accel.errors import Invalid, NotFound, TooLarge, Unavailable

MAX_BODY = 1024 * 1024
BODY_TOO_LARGE = f"The request body is larger than the limit of {MAX_BODY} bytes."
JSON = "application/json"
Reply: TypeAlias = Json | webob.Response | None
Handler = Callable[..., Reply]


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    rule: str | None
    """None for the few routes that need no token."""
    hints: Mapping[str, Any]
    status: int
    also: Sequence[int]
    """Statuses that its method, its path and its query do not imply."""
    has_reply: bool
    media: str
    """For any type but JSON, the handler makes the whole response."""
    summary: str
    """The first line of the handler's docstring. Without one, the rule's meaning is shown."""

    @cached_property
    def models(self) -> Mapping[str, TypeAdapter[Any]]:
        """By parameter: `query`, `body`, and those in the path. Not made at the start."""
        return {
            n: TypeAdapter(hint) for n, hint in self.hints.items() if n not in ("ctx", "return")
        }

    def arguments(self, ctx: RequestContext) -> dict[str, Any]:
        found = {
            name: _validate(self.models[name], value, name, name)
            for name, value in ctx.path_values.items()
        }
        query = _validate(self.models.get("query", NO_QUERY), ctx.query.mixed(), "", "query")
        if "query" in self.models:
            found["query"] = query
        if "body" in self.models:
            found["body"] = _validate(self.models["body"], _json(ctx.body), "", "body")
        return found


NO_QUERY = TypeAdapter(Query)


def route(
    method: str,
    path: str,
    rule: str | None,
    status: int = 200,
    *,
    also: Sequence[int] = (),
    media: str = JSON,
) -> Callable[[Handler], Any]:
    def decorate(handler: Handler) -> Any:
        hints = get_type_hints(handler, include_extras=True)
        summary = (handler.__doc__ or "").partition("\n")[0].removesuffix(".")
        has_reply = hints["return"] is not NoneType
        spec = Route(method, path, rule, hints, status, also, has_reply, media, summary)

        def controller(self: object, ctx: RequestContext) -> Reply:
            if rule:
                ctx.authorize(rule)
            ctx.status = status
            try:
                reply = handler(self, ctx, **spec.arguments(ctx))
            except (NotFound, Unavailable) as error:
                reply = ctx.accepted_reply(error)
            return reply if spec.has_reply else None

        exposed = pecan.expose("json")(controller)
        exposed.spec = spec
        return exposed

    return decorate


def routes_of(controllers: Iterable[object]) -> list[tuple[Route, Any]]:
    return [
        (member.spec, getattr(controller, name))
        for controller in controllers
        for name, member in vars(type(controller)).items()
        if hasattr(member, "spec")
    ]


class Application(pecan.Pecan):  # type: ignore[misc]
    """Pecan's object dispatch would take a profile named `index` for a method; a table does not.

    Its own `route` and `invoke_controller` also make a new class for every request.
    """

    def __init__(self, backend: Backend, controllers: Iterable[object]) -> None:
        super().__init__(
            None,
            hooks=[ReplyHook()],
            # Pecan's own class logs a traceback for a path that is not UTF-8, and gives no reason.
            request_cls=webob.Request,
            guess_content_type_from_ext=False,
        )
        self._backend = backend
        self._paths: dict[re.Pattern[str], dict[str, Any]] = {}
        for spec, controller in routes_of(controllers):
            pattern = re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", spec.path.strip("/")))
            self._paths.setdefault(pattern, {})[spec.method] = controller

    def route(
        self, request: webob.Request, _root: None, path: str
    ) -> tuple[Any, list[RequestContext]]:
        ctx = request.context["ctx"] = RequestContext(self._backend, request)
        ctx.body = _take_body(request)
        request.pecan["content_type"] = JSON
        path = path.removeprefix("/").rstrip("/")
        for pattern, methods in self._paths.items():
            if found := pattern.fullmatch(path):
                method = "GET" if request.method == "HEAD" else request.method
                if method not in methods:
                    allowed = ", ".join(sorted(methods))
                    detail = f"This route takes {allowed}, not {request.method}."
                    raise webob.exc.HTTPMethodNotAllowed(detail, headers={"Allow": allowed})
                ctx.path_values = found.groupdict()
                return methods[method], [ctx]
        raise NotFound(f"There is no route {'/' + path!r}.")

    def invoke_controller(self, controller: Handler, args: Any, _kwargs: Any, state: Any) -> None:
        (ctx,) = args
        reply = controller(ctx)
        if not isinstance(reply, webob.Response):
            body = b"" if reply is None else ctx.redact_processes(jsonify.encode(reply)).encode()
            reply = webob.Response(body, ctx.status, content_type=JSON)
        state.response = reply


def _take_body(request: webob.Request) -> bytes:
    """Take it away from Pecan, which would parse it before any limit or policy applied."""
    too_large = TooLarge(BODY_TOO_LARGE)
    length = request.content_length
    if length and length > MAX_BODY:
        raise too_large
    try:
        chunked = "chunked" in request.headers.get("Transfer-Encoding", "").lower()
        body: bytes = request.body_file_raw.read(MAX_BODY + 1 if chunked else max(length or 0, 0))
    except (OSError, ValueError) as error:
        raise Invalid(f"The request body could not be read: {error}") from error
    if len(body) > MAX_BODY:
        raise too_large
    request.body, request.content_type = b"", None
    return body


def _json(body: bytes) -> object:
    try:
        return pydantic_core.from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise Invalid(f"The request body is not JSON in UTF-8: {error}.") from None


def _validate(model: TypeAdapter[Any], value: object, name: str, whole: str) -> Any:
    try:
        return model.validate_python(value)
    except ValidationError as error:
        faults = []
        for each in error.errors(include_url=False, include_context=False)[:5]:
            parts = (f"[{p}]" if isinstance(p, int) else f".{p[:80]}" for p in each["loc"])
            where = f"{name}{''.join(parts)}".removeprefix(".") or whole
            what = re.sub(r"^Value error, | or instance of \w+", "", each["msg"])
            faults.append(f"{where}: {what}")
        raise Invalid(f"{'; '.join(faults)}.") from None
