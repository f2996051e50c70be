"""Messages as JSON data. A new field needs a default, and a new kind must be safe to ignore.

Anything more needs a new VERSION.
"""

from typing import Any, get_args

from accel import codec
from accel.errors import Invalid
from accel.model.messages import ToAgent, ToConductor

VERSION = "1.0"
KINDS = {kind.__name__: kind for kind in (*get_args(ToConductor), *get_args(ToAgent))}


def encode(message: ToConductor | ToAgent) -> dict[str, Any]:
    """Return a message as its kind, which is its class's name, and its fields as JSON data."""
    return {"kind": type(message).__name__, "body": codec.dump(message)}


def decode(kind: str, body: object) -> Any:
    """Return the message that `encode` made this from. Raise Invalid for an unknown kind."""
    if kind not in KINDS:
        raise Invalid(f"Ignoring a message of kind {kind!r}, which only a later accel knows.")
    return codec.load(KINDS[kind], body)
