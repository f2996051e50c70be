"""accel profile"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO

import click

from accel.cli import completion, options
from accel.cli.exit_status import CommandError
from accel.cli.files import profile_drafts, profile_hints
from accel.cli.files.profile_drafts import MODEL_KEY, TARGET_KEY, Pair, ProfileDraft
from accel.cli.output import connect, format_option, print_json, print_table, say
from accel.cli.suggestions import suggest_profile

if TYPE_CHECKING:
    from accel.client import Client, Profile

# After a model, each part that has neither `=` nor `:` is another model.
PAIR = re.compile(rf"(?i)\s*{MODEL_KEY}\s*=[^,]*(?:,[^,=:]+(?=,|$))*|[^,]+")


def _repeatable_option(
    flag: str, metavar: str, names: completion.Completer, help_text: str
) -> options.Decorator:
    help_text += " May be repeated."
    return click.option(flag, multiple=True, metavar=metavar, shell_complete=names, help=help_text)


@click.group()
def profile() -> None:
    """Manage device profiles: named requests for accelerators."""


@profile.command()
@click.argument("name", required=False)
@click.argument("groups", metavar="[GROUP]...", nargs=-1)
@_repeatable_option(
    "--resource", "CLASS[=N]", completion.resource_classes, "N units of a class, or one."
)
@_repeatable_option(
    "--trait", "NAME[=forbidden]", completion.traits, "A trait to have, or not to have."
)
@_repeatable_option(
    "--model",
    "NAME[,NAME]",
    completion.models,
    "Any of these, the first preferred. Implies --resource PGPU.",
)
@click.option(
    "--min-memory", metavar="SIZE", help="For each unit, such as 20G. Implies --resource GPU."
)
@click.option("--count", metavar="N", help="Ask for each group N times.")
@click.option(
    "--affinity",
    metavar="[nvlink|switch|numa]",
    shell_complete=completion.affinities,
    help="What all the units must share. Without it, closeness is a preference.",
)
@options.function("The FPGA function to load. Implies --resource FPGA.")
@options.bitstream("The bitstream to load. Implies --resource FPGA.")
@click.option(
    "--for-container", is_flag=True, help="Take only what a container can use, as CUDA needs."
)
@options.file()
@click.option("--description", help="What it is for.")
@format_option
def create(
    name: str | None,
    groups: Sequence[str],
    resource: Sequence[str],
    trait: Sequence[str],
    model: Sequence[str],
    min_memory: str | None,
    count: str | None,
    affinity: str | None,
    function: str | None,
    bitstream: str | None,
    for_container: bool,
    file: BinaryIO | None,
    description: str | None,
    form: str,
) -> None:
    """Create a profile from flags, from groups or from a file.

    The flags make one group. Each GROUP is KEY=VALUE pairs with commas between, or JSON.
    NAME and --description replace those of a file. --count, --affinity and --for-container
    apply to every group. To change a profile, or to give a file again, use `accel apply`.

    \b
    accel profile create train --resource PGPU=4 --model H100,A100 --affinity nvlink
    accel profile create infer --resource GPU --min-memory 20G
    accel profile create small --resource VGPU --trait CUSTOM_MDEV_MTTY_1
    accel profile create cuda --resource PGPU --for-container
    accel profile create gzip --function gzip
    accel profile create both resources:VGPU=1 resources:FPGA=1,accel:function_name=gzip
    accel profile create --file profiles.yaml
    """
    values = {
        "function_name": function,
        "bitstream_id": bitstream,
        "model": ",".join(model) if model else None,
        "min_memory": min_memory,
    }
    flags = profile_drafts.from_flags(resource, trait, values)
    for_every_group = (
        ("--count", "accel:count", count),
        ("--affinity", "accel:affinity", affinity),
        ("--for-container", TARGET_KEY, "container" if for_container else None),
    )
    if sum(map(bool, (flags, groups, file))) != 1:
        raise click.UsageError("Give one of: flags such as --resource, GROUP arguments, --file.")
    wanted = _drafts_from_file(file) if file else [_draft_from_arguments(groups, flags)]
    if len(wanted) > 1 and (name or description):
        raise click.UsageError("The file has several profiles, so give no NAME or --description.")
    for draft in wanted:
        draft.name, draft.description = name or draft.name, description or draft.description
        if not draft.name:
            raise click.UsageError(f"{draft.location_of('')}The profile needs a NAME.")
        for flag, key, value in for_every_group:
            if value is not None:
                draft.set_in_every_group(flag, key, value)

    client = connect()
    made = _create_all(client, wanted)
    _print_profiles(made if len(made) > 1 else made[0], form)
    warnings = profile_hints.list_warnings(client, wanted)
    say(*(f"Warning: {warning}" for warning in warnings), err=True)


@profile.command("list")
@format_option
def list_(form: str) -> None:
    """List the profiles."""
    _print_profiles(connect().profiles(), form)


@profile.command()
@click.argument("name", shell_complete=completion.profiles)
@format_option
def show(name: str, form: str) -> None:
    """Show a profile, by name or UUID."""
    client = connect()
    with suggest_profile(client, name):
        _print_profiles(client.profile(name), form)


@profile.command()
@click.argument(
    "names", metavar="NAME...", nargs=-1, required=True, shell_complete=completion.profiles
)
def delete(names: Sequence[str]) -> None:
    """Delete profiles that nothing uses."""
    client = connect()
    for name in names:
        with suggest_profile(client, name):
            client.delete_profile(name)


def _drafts_from_file(file: BinaryIO) -> list[ProfileDraft]:
    from accel.cli.files.profile_files import ProfileFile
    from accel.cli.files.yaml_file import load

    name, data = load(file)
    return ProfileFile(name).read(data)


def _draft_from_arguments(groups: Sequence[str], flags: Sequence[Pair]) -> ProfileDraft:
    """Build a draft from the flags, or from GROUP arguments in JSON or as KEY=VALUE pairs."""
    from accel.cli.files.profile_files import ProfileFile

    draft = ProfileDraft()
    if flags:
        draft.add_group(flags)
    for text in groups:
        if text.lstrip().startswith(("[", "{")):
            for each in ProfileFile("GROUP").read(text.encode(errors="surrogateescape")):
                draft.groups += each.groups
        else:
            draft.add_group(_parse_pairs(text))
    return draft


def _parse_pairs(text: str) -> Iterator[Pair]:
    """Yield the pairs of `KEY=VALUE,KEY=VALUE`. A list of models has commas of its own."""
    for found in PAIR.finditer(text):
        pair = found[0]
        key, equals, value = pair.partition("=")
        if not pair.strip():
            continue
        if not equals:
            why = f"{pair.strip()!r} is not KEY=VALUE. For a file, use --file."
            raise click.BadParameter(why, param_hint="GROUP")
        yield key, value, ""


def _create_all(client: "Client", wanted: Sequence[ProfileDraft]) -> list["Profile"]:
    """Create all the profiles or none, so that a corrected file can be given again."""
    from accel.client import ClientError

    made: list[Profile] = []
    try:
        for draft in wanted:
            made.append(_create(client, draft))
    except BaseException as error:
        with suppress(ClientError):
            while made:
                client.delete_profile(made[-1].uuid)
                made.pop()
        if made:
            error.add_note(f"These were created: {', '.join(each.name for each in made)}.")
        raise
    return made


def _create(client: "Client", draft: ProfileDraft) -> "Profile":
    """Create one profile. If it is refused, add the line of the mistake and a spelling hint."""
    from accel.client import ApiError

    try:
        return client.create_profile(str(draft.name), draft.groups, draft.description)
    except ApiError as error:
        if error.code not in ("invalid", "conflict"):
            raise
        refusal = str(error).removeprefix("[0].")  # The body is a list of one profile.
        raise CommandError(profile_hints.explain_refusal(client, draft, refusal)) from error


def _print_profiles(found: "Profile | list[Profile]", form: str) -> None:
    def groups(each: "Profile") -> list[str]:
        return [",".join(f"{k}={v}" for k, v in group.items()) for group in each.groups]

    if form == "json":
        print_json(found)
        return
    profiles = found if isinstance(found, list) else [found]
    rows = ((each.name, groups(each), each.description, each.uuid) for each in profiles)
    print_table(["Name", "Groups", "Description", "UUID"], rows)
