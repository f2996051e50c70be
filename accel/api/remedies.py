"""Shows a remedy with only those of its commands that the caller may run."""

from accel.api import policy, replies
from accel.api.context import RequestContext
from accel.model.reporting.remedies import Remedy

ASK_AN_ADMIN = "Ask an admin for what your role may not do."
# No rule says who can log in to a host, so such commands are shown to admins.
ON_A_HOST = policy.ALL_PROJECTS
COMMAND_RULES = {
    "accel attach": "accel:van:attach",
    "accel audit": "accel:audit:run",
    "accel audit --repair": "accel:audit:run",
    "accel binding extend": "accel:binding:extend",
    "accel binding show": "accel:binding:get_one",
    "accel detach": "accel:van:attach",
    "accel device clean": "cyborg:device:clean",
    "accel device disable": "cyborg:device:disable",
    "accel device enable": "cyborg:device:enable",
    "accel device forget": "accel:device:forget",
    "accel device show": "cyborg:device:get_all",
    "accel history": "accel:history:get_all",
    "accel host choose": "accel:host:choose",
    "accel host drain": "accel:host:drain",
    "accel host forget": "accel:host:forget",
    "accel host resume": "accel:host:drain",
    "accel host show": "accel:host:get_one",
    "accel move": "accel:binding:delete",
    "accel release": "accel:binding:delete",
    "accel release --force": policy.FORCE,
    "accel release --van": policy.FORCE,
    "accel reset-gpu": ON_A_HOST,
    "accel van adopt": "accel:van:adopt",
    "accel van clean": "accel:van:clean",
    "accel van list": "accel:van:get_all",
    "accel van mark-clean": "accel:van:mark_clean",
    "journalctl": ON_A_HOST,
    "nova-manage placement audit": ON_A_HOST,
    "openstack server reboot --hard": policy.ALL_PROJECTS,
    "systemctl restart accel-agent": ON_A_HOST,
    "systemctl status accel-agent": ON_A_HOST,
}


def show_remedy(ctx: RequestContext, remedy: Remedy, *, hidden: bool = False) -> replies.Remedy:
    """Build a reply's `remedy` and `commands`. `hidden` commands would name another's unit."""
    commands: list[replies.Command] = [
        {"purpose": each.purpose, "command": each.line}
        for each in remedy.commands
        if not hidden and ctx.allows(COMMAND_RULES[each.name])
    ]
    is_whole = len(commands) == len(remedy.commands)
    text = remedy.text if is_whole else f"{remedy.text} {ASK_AN_ADMIN}"
    return {"remedy": text, "commands": commands}
