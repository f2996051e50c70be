"""Warnings about profiles that the service accepts, and hints for those that it refuses."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from accel.cli.files.profile_drafts import MODEL_KEY, ProfileDraft
from accel.cli.suggestions import ProfileSpellChecker, function_warnings, model_warnings

if TYPE_CHECKING:
    from accel.client import Client


def list_warnings(
    client: "Client", drafts: Sequence[ProfileDraft], new_traits: Collection[str] = ()
) -> list[str]:
    """Return a warning for each likely mistake. Devices may not have `new_traits` yet."""
    pairs = [pair for draft in drafts for group in draft.groups for pair in group.items()]
    keys = (key for key, _ in pairs if key.removeprefix("trait:") not in new_traits)
    return [
        *ProfileSpellChecker(client).warnings(keys),
        *function_warnings(client, (v for key, v in pairs if key == "accel:function_name")),
        *model_warnings(client, (value for key, value in pairs if key == MODEL_KEY)),
        *(warning for draft in drafts for warning in _affinity_warnings(draft)),
    ]


def explain_refusal(client: "Client", draft: ProfileDraft, refusal: str) -> str:
    """Return the API's message about a profile, with the line of the mistake and a hint."""
    from accel.model.profile_values import HINT

    key = None if HINT in refusal else draft.key_named_in(refusal)
    near = key and ProfileSpellChecker(client).correction(key)
    hint = f" {HINT}{near}?" if near else ""
    return f"{draft.location_of(refusal)}{refusal}{hint}"


def _affinity_warnings(draft: ProfileDraft) -> Iterator[str]:
    """Yield a warning for each affinity that only one of several units has."""
    from accel.model.profiles import AFFINITY, parse_groups

    units = Counter(each.affinity for each in parse_groups(draft.groups) for _ in each.classes())
    for affinity, count in units.items():
        if affinity and count == 1 < units.total():
            yield (
                f"only one unit of {draft.name} has {AFFINITY}={affinity}; "
                "give the key to each group that must share it."
            )
