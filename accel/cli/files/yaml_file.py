"""Parses a YAML or JSON file, and reports a mistake with its line.

It works on the parser's nodes. They know their lines, they keep a repeated key, an alias is
never expanded, and a value is the text that was written, be that `no`, `1e3` or `010`.
"""

import re
from typing import BinaryIO

import yaml
from yaml import MappingNode, Node, ScalarNode
from yaml.reader import ReaderError

from accel.errors import Invalid
from accel.model.profiles import MAX_GROUP_KEYS

MAX_BYTES = 256 * 1024
MAX_EXPANDED = 1 << 20
MAX_DEPTH = 50

NULLS = ("", "~", "null", "Null", "NULL")
CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\xab\xbb"
CURLY_QUOTE_ADVICE = 'it has a curly quote; use straight ones (")'
KEY_ADVICE = "write each key as in `resources:VGPU: 1`, with a space after the last colon only"
NO_MERGE_KEYS = "merge keys (<<) are not read; write the keys out"


class _Loader(yaml.BaseLoader):
    def peek(self, index: int = 0) -> str:
        """Read tabs and no-break spaces as spaces: JSON and text from web pages have them."""
        character: str = super().peek(index)
        return " " if character in "\t\xa0" else character

    def fetch_more_tokens(self) -> None:
        """Refuse deep nesting: the scanner takes quadratic time, and the composer recurses."""
        if self.flow_level + len(self.indents) > MAX_DEPTH:
            why = "it is nested too deeply"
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


def load(file: BinaryIO) -> tuple[str, bytes]:
    """Return an open file's name for messages, and enough of its content to tell its size."""
    return getattr(file, "name", "<stdin>"), file.read(MAX_BYTES + 1)


class YamlFile:
    """A base class for the parser of one file. `name` is what its error messages call the file."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._expanded = 0

    def _documents(self, data: bytes) -> list[Node]:
        """Return the root node of each YAML document that is not empty."""
        if len(data) > MAX_BYTES:
            raise Invalid(f"{self._name} is larger than {MAX_BYTES // 1024} KiB, the limit.")
        try:
            return [each for each in yaml.compose_all(data, _Loader) if not is_null(each)]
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

    def _pairs(self, node: Node, otherwise: str) -> list[tuple[Node, Node]]:
        """Return a mapping's keys and values. If it is no mapping, fail with `otherwise`."""
        if not isinstance(node, MappingNode):
            raise self._error(node, otherwise)
        return list(node.value)

    def _text(self, node: Node) -> str:
        """Return a scalar's text, or raise Invalid for any other node."""
        if not isinstance(node, ScalarNode):
            raise self._error(node, "text is expected, not a list or a mapping")
        if node.tag not in ("tag:yaml.org,2002:str", "tag:yaml.org,2002:int"):
            raise self._error(node, f"the tag {node.tag} has no meaning here")
        if not node.style and node.value.startswith(tuple(CURLY_QUOTES)):
            raise self._error(node, CURLY_QUOTE_ADVICE)
        self._expanded += len(node.value) + 1
        if self._expanded > MAX_EXPANDED:
            why = f"with its aliases written out, the file is over {MAX_EXPANDED >> 20} MiB"
            raise self._error(node, why)
        try:  # PyYAML reads a pair of JSON's escapes as two surrogates.
            return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16").strip())
        except UnicodeError:
            raise self._error(node, f"{node.value!r:.80} is not valid UTF-8") from None

    def _error(self, node: Node, why: str) -> Invalid:
        """Return an error about the node, prefixed with its file and line."""
        return Invalid(f"{self._location(node)}{why}{'' if why.endswith('?') else '.'}")

    def _location(self, node: Node) -> str:
        """Return the prefix "FILE, line N: " for a message about the node."""
        return self._line_location(node.start_mark.line)

    def _line_location(self, index: int) -> str:
        return f"{self._name}, line {index + 1}: "


def is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style and node.value in NULLS


def keys_of(node: Node) -> list[str]:
    """Return a mapping's keys in lower case, or nothing for any other node."""
    items = node.value[:MAX_GROUP_KEYS] if isinstance(node, MappingNode) else []
    return [key.value.strip().lower() for key, _ in items if isinstance(key, ScalarNode)]


def _explain_syntax_error(error: yaml.MarkedYAMLError, mark: yaml.Mark) -> str:
    """Return the parser's message with the likely cause; it often notices a line late."""
    why, begun = str(error.problem), error.context_mark
    if begun and begun.line != mark.line:
        why += f" ({error.context} that starts on line {begun.line + 1})"
    lines = (mark.buffer or "").splitlines()[: mark.line + 1]
    near = "\n".join(lines[-2:])
    if "```" in near:
        return f"{why}; remove the ``` lines that came with it from Markdown"
    if any(quote in near for quote in CURLY_QUOTES):
        return f"{why}; {CURLY_QUOTE_ADVICE}"
    if any(re.search(r"(^|\s)(//|/\*)", line) for line in lines):
        return f"{why}; a comment must start with #"
    if re.search(r"^ *\t", near, re.MULTILINE) and "flow" not in str(error.context):
        return f"{why}; it is indented with a tab, so use spaces"
    if "alias" in f"{error.context} {why}":
        return f'{why}; put a pattern that begins with * in quotes, as in "*"'
    if why.startswith(("mapping values", "could not find expected ':'")):
        return f"{why}; check the indentation, and {KEY_ADVICE}"
    return why
