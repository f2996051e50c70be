"""A forgiving parser for oslo.config's file format.

oslo.config's own reader refuses a byte-order mark. Worse, it is silent when it skips `[default]`
and `Port`, keeps a trailing comment in a value, or joins an indented option to the one above.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from oslo_config import cfg

from accel.errors import BadConfiguration

SECTION = re.compile(r"\[\s*([^\s\[\]][^\[\]]*?)\s*\]\s*(?:[#;].*)?")
ASSIGNMENT = re.compile(r"([^=:\s\[][^=:\s]*)\s*[=:](.*)")
"""A name has no spaces: else `password abc==` would match, and a warning would quote it."""
QUOTED = r"\"[^\"]*\"|'[^']*'|\u201c[^\u201d]*\u201d"
FREE_TEXT = re.compile(
    r"(password|secret|secret_key|(^|access_)token|_format|_format_\w+|exception_prefix|_command)$"
)
"""Matches the options whose values may hold any character, such as # or a comma."""


@dataclass
class Setting:
    """One `name = value` of a configuration file, and where it was written."""

    file: Path
    line: int
    section: str
    name: str
    value: str
    spelling: str
    """The name as written, with the capitals that a third party's option may have."""

    def __str__(self) -> str:
        return f"[{self.section}] {self.name} ({self.file}:{self.line})"


class Parser(cfg.ConfigParser):
    """Makes oslo.config read its files with `read`."""

    def parse(self) -> None:  # type: ignore[override]
        for setting in read(Path(self.filename)):
            self.new_section(setting.section)
            for name in {setting.name, setting.spelling}:
                self.assignment(name, [setting.value])


def read(file: Path) -> list[Setting]:
    """Return the file's settings in order. Raise BadConfiguration for a line that is unclear."""
    try:
        lines = file.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        number = error.object[: error.start].count(b"\n") + 1
        raise BadConfiguration(f"{file}:{number}: it is not UTF-8; save it as UTF-8.") from error
    settings: list[Setting] = []
    section, margin = None, None
    for number, line in enumerate(lines, 1):
        text, indent = line.strip(), len(line) - len(line.lstrip())
        try:
            if "\0" in text:
                raise ValueError("it is not UTF-8; save it as UTF-8")
            if not text:
                margin = None
            elif text.startswith(("#", ";")):
                continue
            elif margin is not None and indent > margin and _continues_value(settings[-1], text):
                settings[-1].value += "\n" + _without_comment(settings[-1].name, text)
            elif found := SECTION.fullmatch(text):
                section, margin = section_name(_normalize_name(found[1])), None
            elif not (found := ASSIGNMENT.fullmatch(text)):
                raise ValueError("a line must be `[section]`, `name = value` or `# comment`")
            elif section is None:
                raise ValueError("an option needs a section above it, such as [DEFAULT]")
            else:
                name, margin = _normalize_name(found[1]).replace("-", "_"), indent
                value = _without_comment(name, found[2])
                settings.append(Setting(file, number, section, name, value, found[1]))
        except ValueError as error:
            # The line is not quoted, as it may hold a password.
            raise BadConfiguration(f"{file}:{number}: {error}.") from error
    for setting in settings:
        setting.value = _unquoted(setting.name, setting.value.strip())
    return settings


def section_name(text: str) -> str:
    """Return the section's name as oslo.config spells it: DEFAULT, or else lower case."""
    return "DEFAULT" if text.lower() == "default" else text.lower()


def _normalize_name(text: str) -> str:
    """Return the name in lower case. Raise ValueError if it has an invisible character."""
    for character in text:
        if not character.isprintable():
            raise ValueError(f"the name holds the invisible character {character!r}")
    return text.lower()


def _continues_value(above: Setting, text: str) -> bool:
    """Return whether a line that is indented below an option belongs to its value."""
    if re.match(r"[\w-]+(=|\s*:\s)", text):  # As the items of default_log_levels are.
        if above.value:
            return above.value.endswith(",")
        return text.endswith(",") or bool(FREE_TEXT.search(above.name))
    return not re.match(r"\[[\w .-]+\]|[\w-]+\s+=", text)


def _without_comment(name: str, text: str) -> str:
    """Strip a trailing comment. Raise ValueError if it might be part of the value."""
    free = FREE_TEXT.search(name)
    for found in re.finditer(rf"{QUOTED}|(\s[#;])", text):
        before, after = text[: found.start()].strip(), text[found.end() :]
        if not found[1] or (free and not before):
            continue
        in_path = "/" in before and after[:1].strip()  # As in /srv/disk #1, or a URL's password.
        if (free or in_path) and not re.fullmatch(QUOTED, before):
            raise ValueError(f"a comment may or may not follow {name}; put its value in quotes")
        return before
    return text.strip()


def _unquoted(name: str, value: str) -> str:
    """Strip the quotes from a value, or from each item of a list."""
    more = "" if FREE_TEXT.search(name) else rf"(?:\s*,\s*(?:{QUOTED}))*,?"
    if re.fullmatch(rf"(?:{QUOTED}){more}", value):
        return re.sub(QUOTED, lambda found: found[0][1:-1], value)
    return value[1:-1] if value.startswith(("'", '"')) and value[0] == value[-1] else value
