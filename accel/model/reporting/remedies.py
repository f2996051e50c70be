"""What to do about each problem on the fleet's map and each finding of the audit."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from accel.model.records import Attachment, VanRecord
from accel.model.states import VanState


class Command(NamedTuple):
    purpose: str
    name: str
    """Its first words, such as `accel host resume`, by which its policy rule is found."""
    line: str


@dataclass(frozen=True)
class Remedy:
    text: str
    commands: Sequence[Command] = ()
    """The likeliest comes first. One that destroys anything has its condition in its purpose."""


def command(purpose: str, name: str, *arguments: str, options: Sequence[str] = ()) -> Command:
    """Return a command, quoted for a shell. An argument is never taken for an option."""
    if any(each.startswith("-") for each in arguments):
        words = [*options, "--", *arguments]
    else:
        words = [*arguments, *options]
    return Command(purpose, name, shlex.join([*name.split(), *words]))


def plugin_options(hypervisor: str, location: str) -> list[str]:
    """Return the options with which a command reaches the guests of this hypervisor."""
    plugin = [] if hypervisor == "libvirt" else ["--hypervisor", hypervisor]
    return [*plugin, "--connect", location] if location else plugin


# Hosts


def silent(host: str) -> Remedy:
    return Remedy(
        "It takes no binds until its agent is heard again; its guests keep their units. Check "
        "that the host is up and that its agent reaches the broker. If every host is silent, "
        "check the conductor and the broker.",
        [
            command(f"On {host}, check the agent", "systemctl status accel-agent"),
            _list_vans(host),
            command("If it is gone for good and holds nothing", "accel host forget", host),
        ],
    )


def cloned(host: str, boot_id: str) -> Remedy:
    return Remedy(
        "Stop the second machine's agent, or give it a name of its own with [DEFAULT] host.",
        [
            command("List the machines", "accel host show", host),
            command("If the second machine is the real host", "accel host choose", host, boot_id),
        ],
    )


def drained(host: str) -> Remedy:
    return Remedy(
        "An operator keeps new binds off this host. Resume it when the work is done.",
        [
            command("Let it take binds again", "accel host resume", host),
            _list_vans(host),
            command("Repeat the drain, to see where its instances fit", "accel host drain", host),
        ],
    )


def _list_vans(host: str) -> Command:
    return command("See what the host holds", "accel van list", options=["--host", host])


# Cards


def missing(host: str, address: str) -> Remedy:
    return Remedy(
        "The agent no longer finds this card. Check that it is seated and that its driver is "
        "loaded. It takes binds again as soon as it is found.",
        [
            _list_vans(host),
            command(
                "If it is gone for good and holds nothing", "accel device forget", host, address
            ),
        ],
    )


def fault(host: str, address: str) -> Remedy:
    return Remedy(
        "Fix the cause on the host. The card takes binds again as soon as its driver can use it.",
        [_show_device(host, address), _read_log(host)],
    )


def disabled(host: str, address: str) -> Remedy:
    return Remedy(
        "An operator keeps new binds off this card. Enable it when the work is done.",
        [command("Let it take binds again", "accel device enable", host, address)],
    )


def closed(host: str, address: str, reason: str) -> Remedy:
    """Return the remedy for a deployable that takes no binds, for the reason that it gives."""
    known = (
        command("Erase the drive, with all of its data", "accel device clean", host, address),
        command(f"On {host}, reset the card", "accel reset-gpu", address),
    )
    # A reason may quote a tenant's text, so no command is copied from it.
    named = (each for each in known if f"`{each.line}`" in reason)
    return Remedy(
        "It takes binds again by itself once the cause is gone.",
        [*named, _show_device(host, address)],
    )


def unwiped(host: str) -> Remedy:
    return Remedy(
        "Set that option in the agent's configuration, and restart the agent.",
        [command(f"On {host}, after the change", "systemctl restart accel-agent")],
    )


def unpublished(host: str) -> Remedy:
    return Remedy(
        "Nova is not offered all of this card. Fix the cause; the conductor then writes its "
        "resource provider again by itself.",
        [repair(host, "Compare it with Placement, and have it written now")],
    )


def foreign(host: str, address: str) -> Remedy:
    return Remedy(
        "Nothing, if that is intended: accel leaves these units alone, and counts them against "
        "capacity. To free them, remove them with the software that made them.",
        [_show_device(host, address)],
    )


def held_back(binding: str) -> Remedy:
    return Remedy(
        "Nothing: the card is kept so that a large request in the queue gets its turn.",
        [
            command("See the request", "accel binding show", binding),
            command("If the request should be cancelled", "accel release", binding),
        ],
    )


def _show_device(host: str, address: str) -> Command:
    return command("See the card", "accel device show", host, address)


def _read_log(host: str) -> Command:
    return command(f"On {host}, read the agent's log", "journalctl", options=["-u", "accel-agent"])


# Units and bindings


def broken_unit(state: VanState, van: str) -> Remedy:
    """Return the remedy for a VAN that is lost, withheld or quarantined."""
    if state is VanState.LOST:
        return Remedy(
            "Repair the card, and the agent makes the unit again. Or release it, and bind again.",
            [release_van("If its instance should give it up", van)],
        )
    if state is VanState.WITHHELD:
        return Remedy(
            "Stop the guest or process that has it open. The agent then cleans it by itself.",
            [command("Once it is closed, clean it at once", "accel van clean", van)],
        )
    return Remedy(
        "Fix the cause. The agent keeps trying to clean it, and nobody gets its place until then.",
        [
            command("Try again at once", "accel van clean", van),
            command(
                "If you have cleaned or replaced the card yourself",
                "accel van mark-clean",
                van,
                options=["--reason", "cleaned or replaced by hand"],
            ),
        ],
    )


def unowned(host: str, van: str) -> Remedy:
    return Remedy(
        "A database restore or an import left it without an owner, and a guest may still use it. "
        "Give it to that guest's instance, or release it.",
        [
            command(f"On {host}, find who has it", "accel audit", options=["--host", host]),
            adopt([van]),
            release_van("If no guest uses it", van),
        ],
    )


def failed(host: str, address: str, van: str, binding: str | None) -> Remedy:
    """Return the remedy for a failed bind. `binding` is None once it is released, or for Nova."""
    release = [command("Release the failed binding", "accel release", binding)] if binding else []
    return Remedy(
        "Fix the cause, and bind again. This notice ends an hour after the bind began.",
        [
            command("See what happened", "accel history", options=["--van", van]),
            *release,
            command("If binds keep failing on this card", "accel device disable", host, address),
        ],
    )


def overdue(
    host: str, binding: str, instance: str, attached: Mapping[str, Attachment], *, moving: bool
) -> Remedy:
    """Return the remedy for a lease that has ended. `attached` is by the UUIDs of its VANs."""
    ends = []
    if attached:
        guest = next(iter(attached.values()))
        options = ["--instance", instance, *(word for van in attached for word in ("--van", van))]
        options += plugin_options(guest.hypervisor, guest.location)
        ends = [command(f"On {host}, if its guest should lose it", "accel detach", options=options)]
    elif not moving:
        ends = [command("If its units are no longer needed", "accel release", binding)]
    return Remedy(
        "It keeps its units until the obstacle is gone. Remove that, or extend the lease.",
        [
            command("Give it another hour", "accel binding extend", binding, options=["--for=1h"]),
            *ends,
        ],
    )


def shared(instance: str, holders: Iterable[tuple[str, str | None, str]]) -> Remedy:
    """Return the remedy for an instance of several projects, by each project, binding and VAN."""
    releases = []
    for project, binding, van in holders:
        purpose = f"If it is not an instance of project {project}"
        releases.append(
            command(purpose, "accel release", binding) if binding else release_van(purpose, van)
        )
    return Remedy(
        "An instance belongs to one project. Release the units of the others.",
        [list_instance_vans(instance), *dict.fromkeys(releases)],
    )


def unfinished_move(instance: str, source: str, destination: str, *, is_bound: bool) -> Remedy:
    """Return the remedy for an open move. Until its new units are bound, it can only revert."""
    confirm = command(
        f"If the guest now runs on {destination}", "accel move", instance, options=["--confirm"]
    )
    revert = command(
        f"If the guest stays on {source}", "accel move", instance, options=["--revert"]
    )
    if is_bound:
        text = "It holds units at both ends until the move is confirmed or reverted."
        return Remedy(text, [confirm, revert])
    return Remedy("Revert the move, fix the cause, and move it again.", [revert])


# Findings of the audit


def instance_gone(host: str, instance: str, plugin: Sequence[str] | None) -> Remedy:
    """Return the remedy for units whose guest is gone. `plugin` is None if Nova bound them."""
    if plugin is None:
        options = ["--instance", instance]
        return Remedy(
            "Release its units, unless the server is about to come back.",
            [command("If it is gone for good", "accel release --force", options=options)],
        )
    options = ["--release", "--instance", instance, *plugin]
    return Remedy(
        "Define its guest again and attach the units, or release them.",
        [command(f"On {host}, if it is gone for good", "accel detach", options=options)],
    )


def missing_from_guest(van: VanRecord, guest: str, plugin: Sequence[str]) -> Remedy:
    purpose = f"On {van.hostname}, attach it"
    if van.attachment:
        return Remedy("Attach it again.", [repair(van.hostname, purpose, plugin)])
    if van.by_nova:
        reboot = "openstack server reboot --hard"
        return Remedy(
            "Nova gives a server its units when it starts the guest.",
            [command("If the server may be rebooted", reboot, str(van.instance_uuid))],
        )
    options = ["--instance", str(van.instance_uuid), *plugin]
    return Remedy(
        "Attach it, or release it.",
        [
            command(purpose, "accel attach", guest, options=options),
            release_van("If it is no longer needed", van.uuid),
        ],
    )


def unrecorded(host: str, plugin: Sequence[str]) -> Remedy:
    return Remedy("Record that it is attached.", [repair(host, f"On {host}, record it", plugin)])


def not_bound(host: str) -> Remedy:
    return Remedy(
        "Take the device from that guest with the hypervisor's own tools. accel removes no device "
        "that it has not attached.",
        [_list_vans(host)],
    )


def unowned_in_guest(van: str, instance: str | None) -> Remedy:
    return Remedy(
        "If it is that guest's, give it to its instance. If not, take it from the guest.",
        [adopt([van], instance)],
    )


def wrong_provider(host: str, fault: str | None) -> Remedy:
    cause = f"The last write failed: {fault.rstrip('.')}. Fix that first. " if fault else ""
    return Remedy(f"{cause}Have the conductor write it again.", [repair(host, "Write it now")])


def wrong_allocation(instance: str, provider: str) -> Remedy:
    options = ["--verbose", "--resource_provider", provider]
    return Remedy(
        "Allocations are Nova's, so accel does not change them. They differ for a moment while a "
        "server is built, moved or deleted.",
        [
            list_instance_vans(instance),
            command("On a Nova controller", "nova-manage placement audit", options=options),
        ],
    )


def unowned_allocation(instance: str, vans: Sequence[str], lacking: int) -> Remedy:
    """Return the remedy for a server that lacks so many units, where `vans` have no owner."""
    return Remedy(
        f"Give the server its units, from among those without an owner: {', '.join(vans)}. "
        "Name all of its units in one command, those on other cards too.",
        [adopt(vans if len(vans) <= lacking else ["VAN"] * lacking, instance, by_nova=True)],
    )


# Commands that several remedies have


def adopt(vans: Sequence[str], instance: str | None = None, *, by_nova: bool = False) -> Command:
    """Return the command that gives VANs an owner, with capitals for what accel cannot know."""
    options = ["--instance", instance or "INSTANCE", "--profile", "PROFILE"]
    options += [] if by_nova else ["--project", "PROJECT"]
    purpose = "Give it its owner (fill in the words in capitals)"
    return command(purpose, "accel van adopt", *vans, options=options)


def release_van(purpose: str, van: str) -> Command:
    return command(purpose, "accel release --van", van)


def list_instance_vans(instance: str) -> Command:
    return command(
        "See what the instance holds", "accel van list", options=["--instance", instance]
    )


def repair(host: str, purpose: str, plugin: Sequence[str] = ()) -> Command:
    return command(purpose, "accel audit --repair", options=["--host", host, *plugin])
