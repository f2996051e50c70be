"""The route table, and the Pecan application that dispatches on it.

A handler names its policy rule. Its annotations are the models of its request and its reply.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import NoneType
from typing import Any, TypeAlias, get_args, get_type_hints

import pecan
import pydantic_core
import webob
import webob.exc
from oslo_context import context as oslo_context
from oslo_log import log
from pecan import jsonify
from pecan.hooks import PecanHook
from pydantic import TypeAdapter, ValidationError

from accel.api import error_replies, microversions, replies
from accel.api.context import Backend, RequestContext
from accel.api.request_fields import Query
from accel.errors import AccelError, Invalid, NotFound, TooLarge, Unavailable
from accel.ledger.projects import tokens

LOG = log.getLogger(__name__)

MAX_BODY = 1024 * 1024
BODY_TOO_LARGE = f"The request body is larger than the limit of {MAX_BODY} bytes."
JSON = "application/json"
Reply: TypeAlias = replies.Reply | webob.Response | None
Handler = Callable[..., Reply]


@dataclass(frozen=True)
class Route:
    """One method and path, with all that dispatch and the OpenAPI document need to know."""

    method: str
    path: str
    rule: str | None
    """None for the few routes that need no token."""
    hints: Mapping[str, Any]
    """The handler's annotations."""
    status: int
    extra_statuses: Sequence[int]
    """Statuses that its method, its path and its query do not imply."""
    media: str
    """For any type but JSON, the handler makes the whole response."""
    other_media: str | None
    """A type that the query may ask for instead of JSON. The handler then makes the response."""
    summary: str
    """The first line of the handler's docstring. Without one, the rule's meaning is shown."""
    description: str
    """The rest of the handler's docstring, which is Markdown for the API's users."""

    @property
    def reply_type(self) -> Any:
        """A model from `replies`, NoneType if there is no body, or webob.Response if not JSON."""
        hint = self.hints["return"]
        return get_args(hint)[0] if self.other_media else hint

    @property
    def requires_body(self) -> bool:
        """Whether a request must have a body. It need not if the handler's may be None."""
        return "body" in self.hints and type(None) not in get_args(self.hints["body"])

    @cached_property
    def validators(self) -> Mapping[str, TypeAdapter[Any]]:
        """The validators of `query`, `body` and the path's parameters, built at first use."""
        return {
            n: TypeAdapter(hint) for n, hint in self.hints.items() if n not in ("ctx", "return")
        }

    def parse_arguments(self, ctx: RequestContext) -> dict[str, Any]:
        """Validate the request, and return the handler's keyword arguments, or raise Invalid."""
        arguments = {
            name: _validate(self.validators[name], value, name, name)
            for name, value in ctx.path_values.items()
        }
        query = _validate(self.validators.get("query", NO_QUERY), ctx.query.mixed(), "", "query")
        if "query" in self.validators:
            arguments["query"] = query
        if "body" in self.validators:
            body = _parse_json(ctx.body) if ctx.body or self.requires_body else None
            arguments["body"] = _validate(self.validators["body"], body, "", "body")
        return arguments


NO_QUERY = TypeAdapter(Query)


def route(
    method: str,
    path: str,
    rule: str | None,
    status: int = 200,
    *,
    also: Sequence[int] = (),
    media: str = JSON,
    other_media: str | None = None,
    or_if: Callable[[RequestContext, str], None] = RequestContext.authorize,
) -> Callable[[Handler], Any]:
    """Declare a controller's method as a route, which checks `rule` and validates its input.

    `status` is that of a success, and `also` lists further ones for the OpenAPI document.
    `or_if` decides on a caller who fails `rule`: it raises Forbidden, or lets the caller in.
    """

    def decorate(handler: Handler) -> Any:
        hints = get_type_hints(handler, include_extras=True)
        summary, _, description = inspect.cleandoc(handler.__doc__ or "").partition("\n")
        texts = summary.removesuffix("."), description.strip()
        spec = Route(method, path, rule, hints, status, also, media, other_media, *texts)

        def controller(self: object, ctx: RequestContext) -> Reply:
            if rule and not ctx.allows(rule):
                or_if(ctx, rule)
            ctx.status = status
            try:
                reply = handler(self, ctx, **spec.parse_arguments(ctx))
            except (NotFound, Unavailable) as error:
                reply = ctx.accepted_reply(error)
            return None if spec.reply_type is NoneType else reply

        exposed = pecan.expose("json")(controller)
        exposed.spec = spec
        return exposed

    return decorate


def list_routes(controllers: Iterable[object]) -> list[tuple[Route, Any]]:
    """Return each route of the controllers, with the bound method that serves it."""
    return [
        (member.spec, getattr(controller, name))
        for controller in controllers
        for name, member in vars(type(controller)).items()
        if hasattr(member, "spec")
    ]


class Application(pecan.Pecan):  # type: ignore[misc]
    """A Pecan application that dispatches by the route table.

    Pecan's object dispatch would take a profile named `index` for a method. Its own `route` and
    `invoke_controller` also make a new class for every request.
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
        for spec, controller in list_routes(controllers):
            pattern = re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", spec.path.strip("/")))
            self._paths.setdefault(pattern, {})[spec.method] = controller

    def route(
        self, request: webob.Request, _root: None, path: str
    ) -> tuple[Any, list[RequestContext]]:
        """Return the handler for a request and its context, or raise a 404 or 405."""
        ctx = request.context["ctx"] = RequestContext(self._backend, request)
        ctx.body = _take_body(request)
        request.pecan["content_type"] = JSON
        path = path.removeprefix("/").rstrip("/")
        for pattern, methods in self._paths.items():
            if matched := pattern.fullmatch(path):
                method = "GET" if request.method == "HEAD" else request.method
                if method not in methods:
                    allowed = ", ".join(sorted(methods))
                    detail = f"This route takes {allowed}, not {request.method}."
                    raise webob.exc.HTTPMethodNotAllowed(detail, headers={"Allow": allowed})
                ctx.path_values = matched.groupdict()
                return methods[method], [ctx]
        raise NotFound(f"There is no route {'/' + path!r}.")

    def invoke_controller(self, controller: Handler, args: Any, _kwargs: Any, state: Any) -> None:
        """Call the handler, and make the response from its reply."""
        (ctx,) = args
        reply = controller(ctx)
        if not isinstance(reply, webob.Response):
            body = b"" if reply is None else ctx.redact_processes(jsonify.encode(reply)).encode()
            reply = webob.Response(body, ctx.status, content_type=JSON)
        state.response = reply


class ReplyHook(PecanHook):  # type: ignore[misc]
    """Gives errors Cyborg's shape, and every reply its version headers and a line in the log."""

    def on_route(self, state: Any) -> None:
        """Reset the thread's log context, which still names the last caller that it served."""
        oslo_context.RequestContext(request_id=state.request.environ.get("openstack.request_id"))

    def on_error(self, state: Any, error: Exception) -> webob.Response:
        """Turn any exception into an error response."""
        if isinstance(error, webob.exc.WSGIHTTPException):
            return error_replies.http_error_response(error)
        ctx = state.request.context.get("ctx")
        if isinstance(error, UnicodeDecodeError) and ctx is None:
            error = Invalid("The path or the query is not UTF-8.")
        if not isinstance(error, AccelError):
            error = error_replies.log_internal_error(error)
        return error_replies.error_response(error, ctx.redact_processes if ctx else str)

    def after(self, state: Any) -> None:
        """Add the microversion headers, and log the request."""
        request, response = state.request, state.response
        ctx = request.context.get("ctx")
        version = ctx.version if ctx else microversions.MINIMUM
        response.headers.update(microversions.response_headers(version))
        if response.status_int == 202:
            response.headers.update(error_replies.RETRY_AFTER)
        target = request.environ.get("PATH_INFO", "")
        if query := request.environ.get("QUERY_STRING"):
            target += f"?{query}"
        LOG.info("%r: %d", f"{request.method} {tokens.redact(target)[:500]}", response.status_int)


def _take_body(request: webob.Request) -> bytes:
    """Read the body, up to MAX_BODY, and remove it from the request.

    Pecan would otherwise parse it before any limit or policy applied.
    """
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


def _parse_json(body: bytes) -> object:
    try:
        return pydantic_core.from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise Invalid(f"The request body is not JSON in UTF-8: {error}.") from None


def _validate(model: TypeAdapter[Any], value: object, name: str, root_name: str) -> Any:
    """Return the validated value, or raise Invalid naming the first five bad fields.

    `name` prefixes each field's path. `root_name` is used where the whole value is bad.
    """
    try:
        return model.validate_python(value)
    except ValidationError as error:
        faults = []
        for each in error.errors(include_url=False, include_context=False)[:5]:
            parts = (f"[{p}]" if isinstance(p, int) else f".{p[:80]}" for p in each["loc"])
            where = f"{name}{''.join(parts)}".removeprefix(".") or root_name
            what = re.sub(r"^Value error, | or instance of \w+", "", each["msg"])
            faults.append(f"{where}: {what}")
        raise Invalid(f"{'; '.join(faults)}.") from None
