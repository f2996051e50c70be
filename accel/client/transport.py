"""Requests to the API: their pages, their retries, and their errors as exceptions."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, urlsplit
from uuid import UUID

import requests

from accel import ca_bundle, codec
from accel.client import environment, retries
from accel.client.errors import ApiError, BindError, ClientError, Unreachable

T = TypeVar("T")

# Short enough for any proxy between here and the service.
LONGEST_WAIT = 20
# A bind has its UUID, and an instance has one move at a time, so a repeat binds nothing more.
REPEATABLE_POSTS = (("POST", "bindings"), ("POST", "moves"))


class Transport:
    """One HTTP session with the service."""

    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        self.url = url.rstrip("/").removesuffix("/v2")
        if not self.url.startswith(("http://", "https://")):
            raise ClientError(f"The service's URL must start with http:// or https://: {url!r}")
        self.credentials = environment.token_credentials(token)
        self.session = requests.Session()
        self.session.verify = ca_bundle.for_requests() or True
        self._timeout = timeout

    def list_all(
        self, record_type: type[T], collection: str, key: str | None = None, **query: Any
    ) -> list[T]:
        """Return all the records of a collection. `key` is the reply's, if that differs."""
        return list(self.iter_items(record_type, collection, key, **query))

    def iter_items(
        self, record_type: type[T], collection: str, key: str | None, **query: Any
    ) -> Iterator[T]:
        """Yield a collection's records, fetching pages as they are needed."""
        for page in self.iter_pages(collection, **query):
            for item in self.parse(list[Any], page.get(key or collection)):
                yield self.parse(record_type, item)

    def iter_pages(self, collection: str, body: object = None, **query: Any) -> Iterator[Any]:
        """Yield each page of a collection as JSON. With a `body`, they are fetched by POST."""
        while True:
            page = self.send("POST" if body else "GET", [collection], body, **query)
            yield page
            if "next" not in page:
                return
            # `next` is not followed, so that the token goes only to self.url.
            given = dict(parse_qsl(urlsplit(page["next"]).query))
            query["marker"] = given["marker"]
            # The ends of a period, and the services that an audit no longer waits for.
            query |= {key: given[key] for key in ("from", "to", "hung") if key in given}

    def send(
        self,
        method: str,
        path: Sequence[str | UUID],
        body: object = None,
        *,
        wait: float = 0,
        **query: Any,
    ) -> Any:
        """Make a request under /v2 and return its JSON, or raise ClientError."""
        reply = self._send_until_accepted(method, path, body, wait, query)
        try:
            return self.parse(dict[str, Any], reply.json() if reply.content else {})
        except requests.JSONDecodeError as error:
            raise Unreachable(f"{self.url} did not answer in JSON; is accel there?") from error

    def get_csv(self, collection: str, **query: Any) -> str:
        """Return a collection as CSV, or raise ClientError."""
        reply = self._send_until_accepted("GET", [collection], None, 0, {**query, "format": "csv"})
        if not reply.headers.get("Content-Type", "").startswith("text/csv"):
            raise Unreachable(f"{self.url} did not answer in CSV; is accel there?")
        return reply.content.decode(errors="replace")

    def _send_until_accepted(
        self,
        method: str,
        path: Sequence[str | UUID],
        body: object,
        wait: float,
        query: Mapping[str, Any],
    ) -> requests.Response:
        """Return the successful response to a request, or raise ClientError.

        While the service is busy it is repeated, if that is safe, until `wait` and the timeout
        have both passed.
        """
        if any(part in ("", ".", "..") for part in path):
            raise ClientError(f"{path[-1]!r} is not a name or a UUID.")
        parts, query, body = _sendable([path, query, body])
        wait = min(wait, LONGEST_WAIT)
        waits_until, errors = time.monotonic() + wait, []
        repeatable = method in ("GET", "PUT") or (method, *parts) in REPEATABLE_POSTS
        while (reply := self._request(method, parts, body, wait, query)).status_code >= 300:
            errors.append(_parse_error(reply))
            wait = max(0, waits_until - time.monotonic())
            pause = retries.retry_delay(errors[-1], reply.headers, wait, repeatable=repeatable)
            if pause is None or time.monotonic() + pause > waits_until + self._timeout:
                raise retries.error_to_raise(errors)
            time.sleep(pause)
            wait = max(0, wait - pause)
        return reply

    def parse(self, record_type: type[T], data: object) -> T:
        """Convert JSON to a record, or raise Unreachable if it is not what accel sends."""
        try:
            return codec.load(record_type, data)
        except ValueError as error:
            raise Unreachable(f"{self.url} did not answer as accel does; is it there?") from error

    def _request(
        self, method: str, path: Sequence[str], body: object, wait: float, query: Mapping[str, Any]
    ) -> requests.Response:
        """Make one attempt, and return the response whatever its status."""
        try:
            return self.session.request(
                method,
                "/".join([self.url, "v2", *(quote(part, safe="") for part in path)]),
                params={**query, "wait": f"{wait:.3f}" if wait else None},
                json=body,
                headers={**self.credentials(), "OpenStack-API-Version": "accelerator 2.3"},
                timeout=self._timeout + wait,
                allow_redirects=False,
                # Set on the session alone, it would lose to REQUESTS_CA_BUNDLE and CURL_CA_BUNDLE.
                verify=self.session.verify,
            )
        except (requests.exceptions.InvalidHeader, UnicodeError):
            raise ClientError("The token has characters that cannot be sent.") from None
        except requests.RequestException as error:
            cause: BaseException = error
            while cause.__context__:
                cause = cause.__context__
            raise Unreachable(f"No answer from {self.url}: {cause}.") from error


def without_none(**fields: object) -> dict[str, object]:
    """Return those fields of a request's body that have a value."""
    return {name: value for name, value in fields.items() if value is not None}


def _sendable(data: Any) -> Any:
    """Return the data with each UUID as a string. Raise ClientError if a string is not UTF-8.

    Python passes on the bytes of an argument in another encoding as lone surrogates.
    """
    if isinstance(data, str):
        try:
            # A pair, as YAML reads JSON's escapes, is sent as the character that it stands for.
            data.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise ClientError(f"{data!r} is not valid UTF-8.") from None
    elif isinstance(data, Mapping):
        return dict(_sendable(list(data.items())))
    elif isinstance(data, list | tuple):
        return [_sendable(each) for each in data]
    return str(data) if isinstance(data, UUID) else data


def _parse_error(reply: requests.Response) -> ApiError:
    """Build the ApiError, or BindError, that an error response stands for."""
    try:
        body = reply.json()
        message = json.loads(body["error_message"])["faultstring"]
    except (ValueError, LookupError, TypeError):  # From Keystone's middleware, or a proxy.
        body, message = {}, f"{reply.url} answered {reply.status_code} {reply.reason}."
    code = body.get("code", "")
    error_type = BindError if code in ("refused", "over_quota", "bind_failed") else ApiError
    return error_type(message, reply.status_code, code, body.get("reasons", ()))
