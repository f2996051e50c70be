"""Replies that describe the service itself."""

from typing import Any, Literal, NotRequired

from accel.api.replies.base import Link, Reply


class Version(Reply):
    id: str
    status: str
    min_version: str
    max_version: str
    links: list[Link]


class VersionList(Reply):
    name: str
    description: str
    versions: list[Version]
    default_version: Version


class Health(Reply):
    status: Literal["ok"]


class OpenApiInfo(Reply):
    title: str
    version: str
    description: str


class OpenApiServer(Reply):
    url: str


class OpenApiDocument(Reply):
    openapi: str
    info: OpenApiInfo
    security: list[dict[str, list[str]]]
    paths: dict[str, Any]
    """A Paths Object of OpenAPI 3.1."""
    components: dict[str, Any]
    """A Components Object of OpenAPI 3.1."""
    servers: NotRequired[list[OpenApiServer]]
