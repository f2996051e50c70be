"""Reads the file of `accel apply`: its profiles, labels and quotas, each with its line."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from yaml import MappingNode, Node, SequenceNode

from accel.cli.files import quota_settings
from accel.cli.files.profile_drafts import ProfileDraft
from accel.cli.files.profile_files import FIELDS, WRAPPERS, ProfileFile, is_group
from accel.cli.files.yaml_file import NO_MERGE_KEYS, is_null, keys_of
from accel.errors import Invalid
from accel.spelling import nearest

SECTIONS = ("profiles", "labels", "quotas")
LABEL_FIELDS = {
    **dict.fromkeys(("host", "hosts"), "hosts"),
    **dict.fromkeys(("address", "addresses"), "addresses"),
    **dict.fromkeys(("model", "models"), "models"),
    **dict.fromkeys(("traits", "trait"), "traits"),
}
"""The API's name for each field of an entry of `labels`."""
LABEL_ADVICE = "each entry of labels is written as in `- {host: gpu-01, traits: [CUSTOM_FAST]}`"
QUOTA_ADVICE = "quotas has the keys of each project, as in `research: {cards: 4}`"


@dataclass
class ApplyDraft:
    """What a file asks for. A section that it lacks is None."""

    profiles: list[ProfileDraft] | None = None
    labels: list[dict[str, list[str]]] | None = None
    quotas: dict[str, dict[str, float | None]] | None = None
    locations: dict[str, str] = field(default_factory=dict)
    """Where each field was written, by the name that the API's errors give it."""


class ApplyFile(ProfileFile):
    """A parser for one file of sections. A file for `accel profile create` counts as `profiles`."""

    def read_sections(self, data: bytes, *, prune: bool) -> ApplyDraft:
        """Parse the file's content. Raise Invalid, naming the line, for a mistake."""
        draft = ApplyDraft(locations={"": f"{self._name}: "})
        found: dict[str, list[Node]] = {}
        for document in self._documents(data):
            for name, node in self._sections(document, draft, prune=prune):
                found.setdefault(name, []).append(node)
        if not found:
            raise Invalid(f"{self._name} has none of the sections {', '.join(SECTIONS)}.")
        if "profiles" in found:
            nodes = (node for each in found["profiles"] for node in self._profile_nodes(each))
            draft.profiles = self._to_drafts(nodes)
            for profile in draft.profiles:
                if not profile.name:
                    raise Invalid(f"{profile.location_of('')}the profile has no name.")
        if "labels" in found:
            entries = (entry for each in found["labels"] for entry in _as_list(each))
            draft.labels = [self._label(e, f"labels[{n}]", draft) for n, e in enumerate(entries)]
        if "quotas" in found:
            draft.quotas = self._quotas(found["quotas"], draft)
        return draft

    def _sections(
        self, document: Node, draft: ApplyDraft, *, prune: bool
    ) -> Iterator[tuple[str, Node]]:
        """Yield the name and the content of each of a document's sections."""
        keys = set(keys_of(document))
        is_profile = bool(keys & {*FIELDS, "device_profile"}) or is_group(document)
        if isinstance(document, SequenceNode) or (is_profile and not keys & set(SECTIONS)):
            if prune:
                why = "to delete every other profile with --prune, list these under `profiles:`"
                raise self._error(document, why)
            yield "profiles", document
            return
        seen: set[str] = set()
        for key, value in self._pairs(document, f"the sections are {', '.join(SECTIONS)}"):
            name = self._text(key).lower()
            name = "profiles" if name in WRAPPERS else name
            self._require_new(key, name, seen, SECTIONS, "section")
            seen.add(name)
            if is_null(value):  # It may have been cut off, and --prune would delete everything.
                none = "{}" if name == "quotas" else "[]"
                raise self._error(key, f"{name} is empty; remove it, or write {none} for none")
            draft.locations.setdefault(name, self._location(key))
            if value.value != []:
                yield name, value
            else:
                yield name, (MappingNode if name == "quotas" else SequenceNode)(value.tag, [])

    def _label(self, node: Node, path: str, draft: ApplyDraft) -> dict[str, list[str]]:
        """Return one entry of `labels`. A field is a list, or text with commas between values."""
        draft.locations[path] = self._location(node)
        entry: dict[str, list[str]] = {}
        for key, value in self._pairs(node, LABEL_ADVICE):
            written = self._text(key).lower()
            name = LABEL_FIELDS.get(written, written)
            self._require_new(key, name, entry, list(dict.fromkeys(LABEL_FIELDS.values())), "field")
            draft.locations[f"{path}.{name}"] = self._location(key)
            entry[name] = []
            for item in _as_list(value):
                if is_null(item):
                    raise self._error(key, f"{written!r} needs a value")
                for text in map(str.strip, self._text(item).split(",")):
                    draft.locations[f"{path}.{name}[{len(entry[name])}]"] = self._location(item)
                    entry[name].append(text.upper() if name == "traits" else text)
        if "traits" not in entry:
            raise self._error(node, f"it has no traits; {LABEL_ADVICE}")
        return entry

    def _quotas(
        self, sections: Sequence[Node], draft: ApplyDraft
    ) -> dict[str, dict[str, float | None]]:
        """Return the keys and values of each project's quota."""
        found: dict[str, dict[str, float | None]] = {}
        for name, keys in (pair for each in sections for pair in self._pairs(each, QUOTA_ADVICE)):
            project, path = self._text(name), f"quotas[{len(found)}]"
            self._require_new(name, project, found)
            if not isinstance(keys, MappingNode):
                raise self._error(name, f"project {project!r} has no keys; {QUOTA_ADVICE}")
            draft.locations[path] = self._location(name)
            limits = found[project] = {}
            for written, value in keys.value:
                key = quota_settings.normalize_key(self._text(written))
                self._require_new(written, key, limits)
                for spelling in (f"[{key!r}]", f".{key}"):  # The ledger's, and pydantic's.
                    draft.locations[f"{path}.limits{spelling}"] = self._location(written)
                text = self._text(value)
                try:
                    limits[key] = quota_settings.parse_value(key, text)
                except Invalid as error:
                    raise Invalid(f"{self._location(written)}{key}: {error}") from None
        return found

    def _require_new(
        self,
        node: Node,
        name: str,
        seen: Collection[str],
        known: Sequence[str] = (),
        noun: str = "",
    ) -> None:
        """Raise Invalid for a key that is repeated, or is not among `known` if those are given."""
        if name == "<<":
            raise self._error(node, NO_MERGE_KEYS)
        if known and name not in known:
            near = nearest(name, known)
            hint = f". Did you mean {near!r}?" if near else f"; use {', '.join(known)}"
            raise self._error(node, f"unknown {noun} {name!r}{hint}")
        if name in seen:
            raise self._error(node, f"{name!r} is given twice")


def _as_list(node: Node) -> list[Node]:
    return list(node.value) if isinstance(node, SequenceNode) else [node]
