"""Runs drivers on a capture. Nothing here reads the local machine or its configuration."""

import copy
import errno
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from oslo_config import cfg

from accel import drivers
from accel.agent.capture import ports
from accel.agent.capture.file import Capture, RecordedCall, RecordedError, call_key
from accel.agent.capture.redaction import HOST_NAME
from accel.conf import loading
from accel.drivers.contract.full_host import FullHost

ERRORS: dict[str, type[Exception]] = {
    each.__name__: each
    for each in (
        *(drivers.DriverError, drivers.InUse, drivers.Missing, drivers.Replaced),
        *(drivers.Unsuitable, drivers.Declined, OSError, ValueError),
    )
}
"""The exceptions that drivers tell apart."""


class Replay:
    """Answers the drivers' calls from a capture. Give them its `host` and `conf`."""

    def __init__(self, capture: Capture) -> None:
        self._calls = {call_key(call.method, call.arguments): call for call in capture.calls}
        self.host: FullHost = ports.read_only_proxy(self._answer_from_capture)
        self.conf: cfg.ConfigOpts = CapturedOptions(capture.options)
        self.missing: dict[str, None] = {}
        """The calls that drivers made and the capture lacks, in order."""

    def _answer_from_capture(self, request: ports.PortCall) -> Any:
        """Return a call's recorded answer. A call that was not recorded is added to `missing`."""
        method = request.method
        name = call_key(method.name, request.arguments)
        if name not in self._calls:
            self.missing[name] = None
            return _answer_unrecorded(request)
        result = replay_call(method, self._calls[name])
        if method.port:
            return ports.read_only_proxy(self._answer_from_capture, request) if result else None
        return result


def replay_call(method: ports.PortMethod, call: RecordedCall) -> Any:
    """Return a recorded call's result, or raise its error."""
    if call.error:
        raise _to_exception(call.error)
    return method.load(call.result)


def _to_exception(error: RecordedError) -> Exception:
    """Rebuild a recorded error, as a subclass of the nearest class that drivers tell apart."""
    base = next((ERRORS[name] for name in error.classes if name in ERRORS), Exception)
    if base is OSError and error.errno is not None:
        return OSError(error.errno, error.message, error.filename)
    # The reason that discovery gives for an unexpected error has the name of its class.
    name = next(filter(str.isidentifier, error.classes), base.__name__)
    made: Exception = type(name, (base,), {})(error.message)
    return made


def _answer_unrecorded(request: ports.PortCall) -> Any:
    """Answer a call that the capture lacks, as a host without the thing asked for would."""
    if request.method.port:
        return None
    if request.default:
        return request.default()
    nothing: object
    for nothing in (None, [], {}, False):
        with suppress(ValueError):
            return request.method.load(nothing)
    subject = str(request.arguments[0]) if request.arguments else request.method.name
    raise OSError(errno.ENOENT, "The capture does not have it", subject)


class CapturedOptions(cfg.ConfigOpts):
    """A configuration in which each driver option has its captured value as its default.

    Some drivers register sections as they are made, so the values cannot be set beforehand.
    """

    def __init__(self, values: Mapping[str, Mapping[str, Any]]) -> None:
        self._captured: Mapping[str, Mapping[str, Any]] = {}
        super().__init__()
        loading.new(self)
        self([], default_config_files=[], default_config_dirs=[], use_env=False)
        self.set_override("host", HOST_NAME)
        # Only now, so that a capture cannot set any option but a driver's.
        self._captured = values

    def register_opt(self, opt: cfg.Opt, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        section = getattr(group, "name", group) or "DEFAULT"
        values = self._captured.get(section, {})
        if opt.dest in values:
            _check_type(section, opt, values[opt.dest])
            opt = copy.copy(opt)
            opt.default = _escape_substitutions(values[opt.dest])
        return super().register_opt(opt, group, *args, **kwargs)


def _check_type(section: str, opt: cfg.Opt, value: Any) -> None:
    """Raise ValueError if a captured value is of a JSON type that the option cannot take.

    oslo.config's types expect text or their own results, and crash on other values.
    """
    try:
        for each in value if opt.multi else [value]:
            with suppress(ValueError):  # Reading the option reports it.
                opt.type(each)
    except (AttributeError, TypeError) as error:
        raise ValueError(f"[{section}] {opt.dest} cannot be {json.dumps(value):.80}") from error


def _escape_substitutions(value: Any) -> Any:
    """Return a value that oslo.config takes literally, without expanding `$name` in it."""
    if isinstance(value, list):
        return [_escape_substitutions(each) for each in value]
    return loading.escape_dollars(value) if isinstance(value, str) else value
