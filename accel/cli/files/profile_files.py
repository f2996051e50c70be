"""Reads profiles from YAML or JSON.

It works on the parser's nodes. They know their lines, they keep a repeated key, an alias is
never expanded, and a value is the text that was written, be that `no`, `1e3` or `010`.
"""

import itertools
import re
from collections.abc import Iterator

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode
from yaml.reader import ReaderError

from accel.cli.files.profile_drafts import MODEL_KEY, Pair, ProfileDraft
from accel.errors import Invalid
from accel.model.profile_values import MAX_MODELS
from accel.model.profiles import MAX_GROUP_KEYS, MAX_GROUPS
from accel.spelling import nearest_same_model

MAX_BYTES = 256 * 1024
MAX_PROFILES = 200
MAX_DEPTH = 50

FIELDS = ("name", "description", "groups")
# What the service adds to a profile that it shows.
IGNORED = ("uuid", "id", "created_at", "updated_at", "links")
WRAPPERS = ("device_profile", "device_profiles")
NULLS = ("", "~", "null", "Null", "NULL")
CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\xab\xbb"
CURLY_QUOTE_ADVICE = 'it has a curly quote; use straight ones (")'
KEY_ADVICE = "write each key as in `resources:VGPU: 1`, with a space after the last colon alone"
COMMA_ADVICE = "within braces a comma ends a value, so write a list as in [H100, A100]"


class _Loader(yaml.BaseLoader):
    def peek(self, index: int = 0) -> str:
        """Read tabs and no-break spaces as spaces: JSON and text from web pages have them."""
        character: str = super().peek(index)
        return " " if character in "\t\xa0" else character

    def fetch_more_tokens(self) -> None:
        """Refuse deep nesting: the scanner takes quadratic time, and the composer recurses."""
        if self.flow_level + len(self.indents) > MAX_DEPTH:
            why = "it is nested too deeply to be a profile"
            raise yaml.MarkedYAMLError(problem=why, problem_mark=_mark_at_line(self.line))
        super().fetch_more_tokens()

    def check_printable(self, data: str) -> None:
        """Refuse control characters, with the line number that PyYAML's own error lacks."""
        if found := self.NON_PRINTABLE.search(data):
            why = f"it has the control character {found[0]!r}; save the file as plain UTF-8 text"
            mark = _mark_at_line(data.count("\n", 0, found.start()))
            raise yaml.MarkedYAMLError(problem=why, problem_mark=mark)


def _mark_at_line(line: int) -> yaml.Mark:
    return yaml.Mark("", 0, line, 0, None, 0)


class ProfileFile:
    """A parser for one file of profiles. `name` is what its error messages call the file."""

    def __init__(self, name: str) -> None:
        self._name = name

    def read(self, data: bytes) -> list[ProfileDraft]:
        """Parse the file's content into drafts. Raise Invalid, naming the line, for a mistake."""
        if len(data) > MAX_BYTES:
            raise Invalid(f"{self._name} is larger than {MAX_BYTES // 1024} KiB, the limit.")
        found = (node for each in self._documents(data) for node in self._profile_nodes(each))
        nodes = list(itertools.islice(found, MAX_PROFILES + 1))
        if not nodes:
            raise Invalid(f"{self._name} has no profile in it.")
        if len(nodes) > MAX_PROFILES:
            raise Invalid(f"{self._name} has more than {MAX_PROFILES} profiles, the limit.")
        return [self._to_draft(node) for node in nodes]

    def _documents(self, data: bytes) -> list[Node]:
        """Return the root node of each YAML document that is not empty."""
        try:
            return [each for each in yaml.compose_all(data, _Loader) if not _is_null(each)]
        except ReaderError as error:
            location = self._line_location(data.count(b"\n", 0, error.position))
            why = f"it is not {error.encoding.upper()} text; save the file as UTF-8"
            raise Invalid(f"{location}{why}.") from None
        except (ValueError, OverflowError):
            raise Invalid(f"{self._name} has an escape that is no Unicode character.") from None
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or _mark_at_line(0)
            raise Invalid(
                f"{self._line_location(mark.line)}{_explain_syntax_error(error, mark)}."
            ) from None

    def _profile_nodes(self, node: Node) -> Iterator[Node]:
        """Yield each profile of a document: a mapping of its fields, or only its groups."""
        if (keys := _keys(node)) and keys[0] in WRAPPERS and len(keys) == 1:
            node = node.value[0][1]
        if isinstance(node, SequenceNode) and not (node.value and _is_group(node.value[0])):
            yield from node.value
        else:
            yield node

    def _to_draft(self, node: Node) -> ProfileDraft:
        draft = ProfileDraft(locations={"": self._location(node)})
        if isinstance(node, SequenceNode) or _is_group(node):
            self._add_groups(draft, node)
            return draft
        fields: dict[str, Node] = {}
        for key, value in self._items(node, "a profile has a name and groups, as in `name: small`"):
            name = self._text(key).lower()
            if name not in FIELDS + IGNORED:
                raise self._error(key, _unknown_field_message(name))
            if name in fields:
                raise self._error(key, f"{name!r} is given twice")
            fields[name], draft.locations[name] = value, self._location(key)
        given = {name: value for name, value in fields.items() if not _is_null(value)}
        if "groups" not in given:
            raise self._error(node, "the profile has no groups")
        draft.name, draft.description = (
            self._text(given[name]) if name in given else None for name in ("name", "description")
        )
        self._add_groups(draft, given["groups"])
        return draft

    def _add_groups(self, draft: ProfileDraft, node: Node) -> None:
        groups = node.value if isinstance(node, SequenceNode) else [node]
        if len(groups) > MAX_GROUPS:
            raise self._error(node, f"a profile may have {MAX_GROUPS} groups, not {len(groups)}")
        for group in groups:
            items = self._items(group, f"this is not a group; {KEY_ADVICE}")
            draft.add_group((self._pair(*each) for each in items), self._location(group))

    def _pair(self, key: Node, value: Node) -> Pair:
        """Return one key of a group with its value and location."""
        name = self._text(key)
        if name == "<<":
            raise self._error(key, _unknown_field_message(name))
        if name.lower() == MODEL_KEY and isinstance(value, SequenceNode):
            # Before they are joined, as aliases could make that a huge text.
            if len(value.value) > MAX_MODELS:
                raise self._error(key, f"a group may name {MAX_MODELS} models")
            return name, ",".join(map(self._text, value.value)), self._location(key)
        if not isinstance(value, ScalarNode) or _is_null(value):
            advice = KEY_ADVICE if ":" in name or not _is_null(value) else COMMA_ADVICE
            raise self._error(key, f"{name!r} needs one value; {advice}")
        return name, self._text(value), self._location(key)

    def _items(self, node: Node, otherwise: str) -> list[tuple[Node, Node]]:
        """Return a mapping's keys and values. If it is no mapping, fail with `otherwise`."""
        if not isinstance(node, MappingNode):
            raise self._error(node, otherwise)
        if len(node.value) > MAX_GROUP_KEYS:
            raise self._error(node, f"{len(node.value)} keys are more than {MAX_GROUP_KEYS}")
        return list(node.value)

    def _text(self, node: Node) -> str:
        """Return a scalar's text, or raise Invalid for any other node."""
        if not isinstance(node, ScalarNode):
            raise self._error(node, "text is expected, not a list or a mapping")
        if node.tag not in ("tag:yaml.org,2002:str", "tag:yaml.org,2002:int"):
            raise self._error(node, f"the tag {node.tag} has no meaning in a profile")
        if not node.style and node.value.startswith(tuple(CURLY_QUOTES)):
            raise self._error(node, CURLY_QUOTE_ADVICE)
        return str(node.value).strip()

    def _error(self, node: Node, why: str) -> Invalid:
        """Return an error about the node, prefixed with its file and line."""
        return Invalid(f"{self._location(node)}{why}{'' if why.endswith('?') else '.'}")

    def _location(self, node: Node) -> str:
        """Return the prefix "FILE, line N: " for a message about the node."""
        return self._line_location(node.start_mark.line)

    def _line_location(self, index: int) -> str:
        return f"{self._name}, line {index + 1}: "


def _is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style and node.value in NULLS


def _keys(node: Node) -> list[str]:
    """Return a mapping's keys in lower case, or nothing for any other node."""
    items = node.value[:MAX_GROUP_KEYS] if isinstance(node, MappingNode) else []
    return [key.value.strip().lower() for key, _ in items if isinstance(key, ScalarNode)]


def _is_group(node: Node) -> bool:
    """Return whether the node has a group's keys, such as `resources:VGPU`, and no profile's."""
    keys = _keys(node)
    return any(":" in key for key in keys) and not set(keys) & set(FIELDS)


def _unknown_field_message(key: str) -> str:
    if key == "<<":
        return "merge keys (<<) are not read; write the keys out"
    if ":" in key:
        return f"{key!r} is not a field; if it is part of a group, indent it under `groups:`"
    near = nearest_same_model(key, FIELDS + WRAPPERS)
    hint = f". Did you mean {near!r}?" if near and near != key else f"; use {', '.join(FIELDS)}"
    return f"unknown field {key!r}{hint}"


def _explain_syntax_error(error: yaml.MarkedYAMLError, mark: yaml.Mark) -> str:
    """Return the parser's message with the likely cause; it often notices a line late."""
    why, begun = str(error.problem), error.context_mark
    if begun and begun.line != mark.line:
        why += f" ({error.context} that starts on line {begun.line + 1})"
    lines = (mark.buffer or "").splitlines()[: mark.line + 1]
    near = "\n".join(lines[-2:])
    if any(quote in near for quote in CURLY_QUOTES):
        return f"{why}; {CURLY_QUOTE_ADVICE}"
    if any(re.search(r"(^|\s)(//|/\*)", line) for line in lines):
        return f"{why}; a comment must start with #"
    if re.search(r"^ *\t", near, re.MULTILINE) and "flow" not in str(error.context):
        return f"{why}; it is indented with a tab, so use spaces"
    if why.startswith(("mapping values", "could not find expected ':'")):
        return f"{why}; check the indentation, and {KEY_ADVICE}"
    return why
