"""The format of a capture's file: JSON, with one call on each line."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from accel import codec, files, jsonfile
from accel.agent.capture import ports
from accel.errors import Invalid

FORMAT_KEY = "accel_capture"
FORMAT = 1
"""Raised only for a change that older readers would misread. They ignore new keys and methods."""
LIMIT_MB = 16


@dataclass(frozen=True)
class RecordedError:
    """An exception that a call raised."""

    classes: list[str]
    """The names of the exception's class and of its bases, in that order."""
    message: str
    errno: int | None = None
    filename: str | None = None


@dataclass(frozen=True)
class RecordedCall:
    """One call of a port's method, with its result or its error."""

    method: str
    arguments: list[Any]
    result: Any = None
    error: RecordedError | None = None


@dataclass(frozen=True)
class Capture:
    """The drivers that discovery ran with, their options, and every call that they made."""

    drivers: list[str]
    calls: list[RecordedCall]
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The drivers' options that were set, by section."""
    version: str = ""
    """Of the accel that made it."""


def call_key(method: str, arguments: list[Any]) -> str:
    """Return the text that identifies a call, such as `read("/sys/...")`."""
    return f"{method}({json.dumps(arguments)[1:-1]})"


def write(path: Path, capture: Capture) -> None:
    """Write a capture atomically. Raise Invalid if it is too large, or cannot be written there."""
    head = {FORMAT_KEY: FORMAT, **asdict(capture)}
    calls = (
        json.dumps({name: value for name, value in call.items() if value is not None})
        for call in head.pop("calls")
    )
    text = json.dumps(head, default=str)[:-1] + ', "calls": [\n' + ",\n".join(calls) + "\n]}\n"
    if len(text) > LIMIT_MB << 20:
        raise Invalid(f"{path} was not written: it would be larger than {LIMIT_MB} MiB, the limit.")
    # Replacing /dev/stdout or /dev/null, as root, would damage the machine.
    if path.exists() and not path.is_file():
        raise Invalid(f"{path} was not written: it is not a regular file.")
    try:
        with files.atomic_write(path.resolve(), mode=files.READABLE) as file:
            file.write(text.encode())
    except OSError as error:
        raise Invalid(f"{path} was not written: {error.strerror}.") from error


def read(path: Path) -> Capture:
    """Read and validate a capture. Raise Invalid if it is damaged, or of another format."""
    try:
        data = jsonfile.read(path, LIMIT_MB)
        if not isinstance(data, dict) or FORMAT_KEY not in data:
            raise ValueError("it was not made by `accel discover --capture`")
        if data[FORMAT_KEY] != FORMAT:
            raise ValueError(
                f"its format is {data[FORMAT_KEY]!r:.20}, and this accel reads format {FORMAT}; "
                "replay it with the version that made it, or a later one"
            )
        capture = codec.load(Capture, data)
        _validate_calls(capture.calls)
    except ValueError as error:
        raise refusal_error(path, jsonfile.describe_error(error)) from error
    return capture


def refusal_error(path: Path, why: str) -> Invalid:
    """Return the error that says why a capture cannot be replayed."""
    return Invalid(f"The capture {path} is refused: {why.rstrip('.')}.")


def _validate_calls(calls: list[RecordedCall]) -> None:
    """Raise ValueError if a call is repeated, or its result is not of its method's type."""
    seen = set()
    for number, call in enumerate(calls):
        name = call_key(call.method, call.arguments)
        if name in seen:
            raise ValueError(f"calls[{number}] repeats {name:.200}")
        seen.add(name)
        method = ports.list_methods().get(call.method)
        if method and not call.error:
            try:
                method.load(call.result)
            except ValueError as error:
                why = jsonfile.describe_error(error)
                raise ValueError(f"calls[{number}], the result of {name:.200}: {why}") from error
