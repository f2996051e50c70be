"""The capture's file: JSON, with one call on each line."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from accel import codec, files, jsonfile
from accel.agent.capture import ports
from accel.errors import Invalid

MARK = "accel_capture"
FORMAT = 1
"""Raised only for a change that older readers would misread. They ignore new keys and methods."""
LIMIT_MB = 16


@dataclass(frozen=True)
class RecordedError:
    classes: list[str]
    """The names of the exception's class and of its bases, in that order."""
    message: str
    errno: int | None = None
    filename: str | None = None


@dataclass(frozen=True)
class RecordedCall:
    method: str
    arguments: list[Any]
    result: Any = None
    error: RecordedError | None = None


@dataclass(frozen=True)
class Capture:
    drivers: list[str]
    calls: list[RecordedCall]
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The drivers' options that were set, by section."""
    version: str = ""
    """Of the accel that made it."""


def call_key(method: str, arguments: list[Any]) -> str:
    """What identifies a call, in a form that a person can read."""
    return f"{method}({json.dumps(arguments)[1:-1]})"


def write(path: Path, capture: Capture) -> None:
    head = {MARK: FORMAT, **asdict(capture)}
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
    try:
        data = jsonfile.read(path, LIMIT_MB)
        if not isinstance(data, dict) or MARK not in data:
            raise ValueError("it was not made by `accel discover --capture`")
        if data[MARK] != FORMAT:
            raise ValueError(
                f"its format is {data[MARK]!r:.20}, and this accel reads format {FORMAT}; "
                "replay it with the version that made it, or a later one"
            )
        capture = codec.load(Capture, data)
        _check(capture.calls)
    except ValueError as error:
        raise refusal_error(path, jsonfile.describe_error(error)) from error
    return capture


def refusal_error(path: Path, why: str) -> Invalid:
    return Invalid(f"The capture {path} is refused: {why.rstrip('.')}.")


def _check(calls: list[RecordedCall]) -> None:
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
                why = (
                    f"calls[{number}], the result of {name:.200}: {jsonfile.describe_error(error)}"
                )
                raise ValueError(why) from error
