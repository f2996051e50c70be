"""How messages name a host's process, and how that name is kept from tenants."""

import re

# No match crosses a double quote, so JSON stays valid, even JSON inside a JSON string.
_NAMED = re.compile(r"""(the container of )?(?<!\w)'[^'"]*' \(pid [0-9]+\)""")
_PROC_PATH = re.compile(r"/proc/[0-9]+(/task/[0-9]+)?")


def describe(command: str, pid: int, *, by_container: bool = False) -> str:
    """Return a process's name for a message, in the form that `redact` finds: 'name' (pid 812)."""
    # A process chooses its own name, quotes and control characters included.
    name = "".join(c if c.isprintable() and c not in "'\"" else "?" for c in command[:32])
    return f"{'the container of ' if by_container else ''}'{name}' (pid {pid})"


def redact(text: str) -> str:
    """Return the text, which may be JSON, without any process's name or pid."""
    if "(pid " in text:  # Far quicker than the pattern, on a long reply.
        text = _NAMED.sub(lambda m: "a container" if m[1] else "a process of the host", text)
    return _PROC_PATH.sub("/proc/PID", text)
