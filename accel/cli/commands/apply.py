"""accel apply"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from accel.cli import options
from accel.cli.exit_status import CommandError, note_if_outcome_unknown
from accel.cli.files import profile_hints, quota_settings
from accel.cli.files.profile_drafts import find_location
from accel.cli.output import connect, format_option, print_json, say
from accel.model.sharing.durations import format_duration

if TYPE_CHECKING:
    from accel.cli.files.apply_file import ApplyDraft
    from accel.client import Client, Difference

IN_PROFILE = re.compile(r"profiles\[([0-9]+)\]\.")
FIELD_OF_ENTRY = re.compile(r"^(labels|quotas)(\[[0-9]+\](\.|: )|: )|^profiles: ")
UNCHANGED = "Nothing was changed."


@click.command()
@options.file(required=True)
@click.option("--dry-run", is_flag=True, help="Show the difference, and change nothing.")
@click.option(
    "--prune", is_flag=True, help="Delete what the file lacks, in the sections that it has."
)
@click.option(
    "--force",
    is_flag=True,
    help="With Placement: change or prune profiles, though Nova reads a server's profile again "
    "to evacuate or unshelve it.",
)
@format_option
def apply(file: BinaryIO, dry_run: bool, prune: bool, force: bool, form: str) -> None:
    """Make profiles, labels and quotas match a file.

    It shows the difference, changes all or nothing, and can be repeated. Each section is optional:

    \b
    profiles:
      - name: train
        description: Four linked GPUs
        groups:
          - {resources:PGPU: 4, accel:affinity: nvlink}
    labels:
      - host: gpu-*
        model: H100
        traits: [CUSTOM_TRAINING]
    quotas:
      research: {cards: 8, max_duration: 7d, self_service: true}

    A profile or a quota in the file is created or replaced. A changed profile affects later binds
    only. Labels are added to the devices that now match an entry's host, address and model, each
    of which is optional and may be a list.

    Only --prune deletes a profile, a label or a quota; `labels: []` then deletes all labels.
    It keeps pins, drivers' traits and accel's own profiles, and fails if a profile is in use.
    """
    from accel.cli.files.apply_file import ApplyFile
    from accel.cli.files.yaml_file import load
    from accel.client import ApiError

    name, data = load(file)
    draft = ApplyFile(name).read_sections(data, prune=prune)
    profiles = [
        {"name": each.name, "description": each.description, "groups": each.groups}
        for each in draft.profiles or ()
    ]
    client = connect()
    send = partial(
        client.apply,
        profiles=None if draft.profiles is None else profiles,
        labels=draft.labels,
        quotas=draft.quotas,
        prune=prune,
        dry_run=dry_run,
    )
    try:
        with note_if_outcome_unknown("Either all of the file is applied or none; run this again."):
            done = send(force=force)
    except ApiError as error:
        if error.code not in ("invalid", "conflict", "needs_force"):
            raise
        advice = UNCHANGED
        if error.code == "needs_force":
            advice += " To go ahead, add --force."
            if dry_run:
                _print_difference(send(force=True), form)
        raise CommandError(_locate(client, draft, str(error)), advice) from error
    _print_difference(done, form)
    if form != "json":
        say(*_summary(done, dry_run))
    say(*(f"Warning: {each}" for each in _list_warnings(client, draft)), err=True)


def _locate(client: "Client", draft: "ApplyDraft", refusal: str) -> str:
    """Return the API's message, with the file's line in place of the number of the entry."""
    if (found := IN_PROFILE.match(refusal)) and draft.profiles:
        profile = draft.profiles[int(found[1])]
        return profile_hints.explain_refusal(client, profile, refusal[found.end() :])
    return find_location(draft.locations, refusal) + FIELD_OF_ENTRY.sub("", refusal)


def _list_warnings(client: "Client", draft: "ApplyDraft") -> list[str]:
    traits = {trait for entry in draft.labels or () for trait in entry["traits"]}
    quotas = (draft.quotas or {}).values()
    keys = {key for limits in quotas for key, value in limits.items() if value is not None}
    warnings = profile_hints.list_warnings(client, draft.profiles, traits) if draft.profiles else []
    return list(dict.fromkeys(warnings + quota_settings.list_warnings(client, sorted(keys))))


def _print_difference(done: "Difference", form: str) -> None:
    if form == "json":
        print_json(done)
        return
    for profile in done.profiles:
        sides = (profile.before, profile.after)
        say(*_compare(f"profile {profile.name}", *(_profile_lines(each) for each in sides)))
    for device in done.labels:
        say(
            *_compare(f"labels of {device.hostname} {device.address}", device.removed, device.added)
        )
    for quota in done.quotas:
        sides = (quota.before, quota.after)
        say(*_compare(f"quota {quota.project_id}", *(_quota_lines(each) for each in sides)))


def _compare(
    title: str, before: Sequence[str] | None, after: Sequence[str] | None
) -> Iterator[str]:
    """Yield the title, marked as new, deleted or changed, and then the lines that differ."""
    yield f"{'+' if before is None else '-' if after is None else '~'} {title}"
    yield from (f"    - {line}" for line in before or () if line not in (after or ()))
    yield from (f"    + {line}" for line in after or () if line not in (before or ()))


def _profile_lines(profile: Mapping[str, Any] | None) -> list[str] | None:
    if profile is None:
        return None
    lines = [f"description: {profile['description']}"] if profile["description"] else []
    for number, group in enumerate(profile["groups"]):
        # A database may return the keys in any order.
        keys = sorted(group, key=lambda key: (not key.startswith("resources:"), key))
        lines.append(f"groups[{number}]: {','.join(f'{key}={group[key]}' for key in keys)}")
    return lines


def _quota_lines(limits: Mapping[str, Any] | None) -> list[str] | None:
    if limits is None:
        return None
    return [
        f"{key}={format_duration(value) if key == 'max_duration' else str(value).lower()}"
        for key, value in limits.items()
    ]


def _summary(done: "Difference", dry_run: bool) -> Iterator[str]:
    """Yield how much was changed, and how much stays that the file lacks."""
    labels = sum(len(each.added) + len(each.removed) for each in done.labels)
    changed = _format_counts(
        {"profiles": len(done.profiles), "labels": labels, "quotas": len(done.quotas)}
    )
    if not changed:
        yield "Nothing to change."
    else:
        yield f"This would change {changed}. {UNCHANGED}" if dry_run else f"Changed {changed}."
    if kept := _format_counts(done.unlisted):
        yield f"Not in the file, and kept without --prune: {kept}."


def _format_counts(counts: Mapping[str, int]) -> str:
    """Return text such as "2 profiles, 1 quota", from the count for each section."""
    return ", ".join(f"{n} {name[:-1] if n == 1 else name}" for name, n in counts.items() if n)
