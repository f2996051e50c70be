"""Maps each namespace to the project in accel whose quota and usage its pods count against."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

PLACEHOLDER = "{namespace}"
MAX_NAMESPACE, MAX_PROJECT = 63, 255
_PATTERN = re.compile(r"[-a-z0-9*?]+")
_KEYSTONE_ID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


@dataclass(frozen=True)
class ProjectRule:
    """The project of the namespaces that match a pattern."""

    pattern: str
    project: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the value of `--project`, NAMESPACE=PROJECT. Raise ValueError if it is bad."""
        pattern, _, project = (part.strip() for part in text.partition("="))
        if not project:
            raise ValueError(f"{text!r} names no project; write NAMESPACE=PROJECT.")
        if not _PATTERN.fullmatch(pattern):
            raise ValueError(f"{pattern!r} is not a namespace's name, or one with * or ? in it.")
        longest = project.replace(PLACEHOLDER, "x" * MAX_NAMESPACE)
        if len(longest) > MAX_PROJECT or not longest.isprintable() or {"{", "}"} & set(longest):
            raise ValueError(
                f"{project!r} is not a project: at most {MAX_PROJECT} printable characters, "
                f"with no braces but those of {PLACEHOLDER}, which counts as {MAX_NAMESPACE}."
            )
        return cls(pattern, project)


def project_for(namespace: str, rules: Sequence[ProjectRule]) -> str:
    """Return the project by the first rule that matches, or else the namespace's own name.

    A name in the form of a Keystone project's id gets a prefix, or whoever may create a namespace
    could spend that project's quota. No namespace has a colon in its name.
    """
    name = f"namespace:{namespace}" if _KEYSTONE_ID.fullmatch(namespace) else namespace
    for rule in rules:
        if fnmatchcase(namespace, rule.pattern):
            return rule.project.replace(PLACEHOLDER, name)
    return name
