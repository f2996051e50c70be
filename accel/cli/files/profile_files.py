"""Reads profiles from YAML or JSON."""

import itertools
from collections.abc import Iterable, Iterator

from yaml import Node, ScalarNode, SequenceNode

from accel.cli.files.profile_drafts import MODEL_KEY, Pair, ProfileDraft
from accel.cli.files.yaml_file import KEY_ADVICE, NO_MERGE_KEYS, YamlFile, is_null, keys_of
from accel.errors import Invalid
from accel.model.profile_values import MAX_MODELS
from accel.model.profiles import MAX_GROUP_KEYS, MAX_GROUPS
from accel.spelling import nearest_same_model

MAX_PROFILES = 200

FIELDS = ("name", "description", "groups")
# What the service adds to a profile that it shows.
IGNORED = ("uuid", "id", "created_at", "updated_at", "links")
WRAPPERS = ("device_profile", "device_profiles", "profiles")
COMMA_ADVICE = "within braces a comma ends a value, so write a list as in [H100, A100]"


class ProfileFile(YamlFile):
    """A parser for one file of profiles."""

    def read(self, data: bytes) -> list[ProfileDraft]:
        """Parse the file's content into drafts. Raise Invalid, naming the line, for a mistake."""
        found = (node for each in self._documents(data) for node in self._profile_nodes(each))
        if not (drafts := self._to_drafts(found)):
            raise Invalid(f"{self._name} has no profile in it.")
        return drafts

    def _to_drafts(self, found: Iterable[Node]) -> list[ProfileDraft]:
        nodes = list(itertools.islice(found, MAX_PROFILES + 1))
        if len(nodes) > MAX_PROFILES:
            raise Invalid(f"{self._name} has more than {MAX_PROFILES} profiles, the limit.")
        return [self._to_draft(node) for node in nodes]

    def _profile_nodes(self, node: Node) -> Iterator[Node]:
        """Yield each profile of a document: a mapping of its fields, or only its groups."""
        if (keys := keys_of(node)) and keys[0] in WRAPPERS and len(keys) == 1:
            node = node.value[0][1]
        if isinstance(node, SequenceNode) and not (node.value and is_group(node.value[0])):
            yield from node.value
        else:
            yield node

    def _to_draft(self, node: Node) -> ProfileDraft:
        draft = ProfileDraft(locations={"": self._location(node)})
        if isinstance(node, SequenceNode) or is_group(node):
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
        given = {name: value for name, value in fields.items() if not is_null(value)}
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
        if not isinstance(value, ScalarNode) or is_null(value):
            advice = KEY_ADVICE if ":" in name or not is_null(value) else COMMA_ADVICE
            raise self._error(key, f"{name!r} needs one value; {advice}")
        return name, self._text(value), self._location(key)

    def _items(self, node: Node, otherwise: str) -> list[tuple[Node, Node]]:
        """Like `_pairs`, for a profile or a group, which has few keys."""
        if len(pairs := self._pairs(node, otherwise)) > MAX_GROUP_KEYS:
            raise self._error(node, f"{len(pairs)} keys are more than {MAX_GROUP_KEYS}")
        return pairs


def is_group(node: Node) -> bool:
    """Return whether the node has a group's keys, such as `resources:VGPU`, and no profile's."""
    keys = keys_of(node)
    return any(":" in key for key in keys) and not set(keys) & set(FIELDS)


def _unknown_field_message(key: str) -> str:
    if key in ("profiles", "labels", "quotas"):
        return f"{key!r} is a section for `accel apply`, where it must not be indented"
    if key == "<<":
        return NO_MERGE_KEYS
    if ":" in key:
        return f"{key!r} is not a field; if it is part of a group, indent it under `groups:`"
    near = nearest_same_model(key, FIELDS + WRAPPERS)
    hint = f". Did you mean {near!r}?" if near and near != key else f"; use {', '.join(FIELDS)}"
    return f"unknown field {key!r}{hint}"
