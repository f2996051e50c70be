"""The Container Device Interface's file format: checking a vendor's file, and writing our own."""

import functools
import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

Edits = dict[str, list[Any]]
"""A `containerEdits` object, as it is in JSON."""

_AbsolutePath = Annotated[str, Field(pattern=r"^/[^\x00]*$")]
_Variable = Annotated[str, Field(pattern=r"^[^=]+=")]
_Id = Annotated[int, Field(ge=0, lt=2**32)]


class _Object(BaseModel):
    """An object of a CDI file. An unknown field is refused, as runtimes refuse it."""

    model_config = ConfigDict(
        extra="forbid", alias_generator=to_camel, coerce_numbers_to_str=True, defer_build=True
    )


class DeviceNode(_Object):
    path: _AbsolutePath
    host_path: _AbsolutePath | None = None
    type: Literal["b", "c", "u", "p"] | None = None
    # Never copied: they change when a module is loaded, and a runtime reads the present ones.
    major: int | None = Field(None, exclude=True)
    minor: int | None = Field(None, exclude=True)
    file_mode: _Id | None = None
    permissions: Annotated[str, Field(pattern="^[rwm]*$")] | None = None
    uid: _Id | None = None
    gid: _Id | None = None


class Mount(_Object):
    host_path: _AbsolutePath
    container_path: _AbsolutePath
    options: list[str] | None = None
    type: str | None = None


class Hook(_Object):
    hook_name: Literal[
        "prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"
    ]
    path: _AbsolutePath
    args: list[str] | None = None
    env: list[_Variable] | None = None
    timeout: int | None = None


def _without_nulls(value: object) -> object:
    """Drop a mapping's null values, because Go writes an empty list as null."""
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


class ContainerEdits(_Object):
    env: list[_Variable] = []
    device_nodes: list[DeviceNode] = []
    hooks: list[Hook] = []
    mounts: list[Mount] = []
    additional_gids: list[_Id] = []
    intel_rdt: object = Field(None, exclude=True)
    net_devices: object = Field(None, exclude=True)

    def as_json(self) -> Edits:
        """Return the edits as CDI's JSON, without empty fields."""
        return self.model_dump(by_alias=True, exclude_defaults=True)


class Device(_Object):
    name: str
    annotations: object = None
    container_edits: Annotated[ContainerEdits, BeforeValidator(_without_nulls)]


class Spec(_Object):
    cdi_version: Annotated[str, Field(pattern=r"^v?[0-9]+\.[0-9]+\.[0-9]+$")]
    kind: str
    annotations: object = None
    devices: list[Device]
    container_edits: Annotated[ContainerEdits, BeforeValidator(_without_nulls)]


@functools.lru_cache(16)  # accel-kube asks every few seconds, and YAML is slow to parse.
def parse(content: bytes, *, is_json: bool) -> Spec:
    """Parse a CDI file that has common edits. Otherwise raise ValueError, with the cause."""
    try:
        data = json.loads(content) if is_json else yaml.safe_load(content)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line}: {error.problem}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(str(error).partition("\n")[0]) from error
    except (LookupError, AttributeError, TypeError, OverflowError) as error:
        # PyYAML lets these through, as for `!!bool foo`.
        raise ValueError(f"a value does not suit its YAML tag ({error!r:.80})") from error
    if not isinstance(data, dict):
        raise ValueError("it is empty" if data is None else "it is not a mapping")
    try:
        return Spec.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def merge_edits(several: Iterable[Edits]) -> Edits:
    """Combine several containerEdits into one, leaving out repeated entries."""
    merged: Edits = {}
    for edits in several:
        for key, entries in edits.items():
            kept = merged.setdefault(key, [])
            kept += [each for each in entries if each not in kept]
    return merged


def build_spec(
    kind: str, devices: Mapping[str, Edits], common: Edits | None = None
) -> dict[str, Any]:
    """Return a CDI file's content. A runtime applies `common` once, for any number of devices."""
    whole = {
        "cdiVersion": _lowest_version(devices, merge_edits([*devices.values(), common or {}])),
        "kind": kind,
        "devices": [{"name": name, "containerEdits": edits} for name, edits in devices.items()],
    }
    return whole | {"containerEdits": common} if common else whole


def _lowest_version(names: Iterable[str], edits: Edits) -> str:
    """Return the lowest CDI version that allows these device names and edits.

    A runtime refuses a version that it does not know, and a field that the version lacks.
    """
    if edits.get("additionalGids"):
        return "0.7.0"
    has_host_path = any("hostPath" in node for node in edits.get("deviceNodes", ()))
    if has_host_path or any(name[0].isdigit() for name in names):
        return "0.5.0"
    return "0.4.0" if any("type" in mount for mount in edits.get("mounts", ())) else "0.3.0"
