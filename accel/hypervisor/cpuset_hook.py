"""The OCI hook that confines a container to its CPUs before its first instruction.

A hook runs on the host, which need not have accel, so the script is in the CDI file itself.
"""

from typing import Any

# A container may have several of these hooks, from several files. Each adds its CPUs to the set
# that the one before noted in the bundle. A set from elsewhere is refused: it is the runtime's,
# which would write it again later.
# `pid` and `bundle` come before the annotations, in which a tenant could repeat those names.
SCRIPT = r"""
fail() { echo "accel cannot give the container CPUs $cpus: $*" >&2; exit 1; }
cpus=$1 state=$(cat)
pid=${state#*\"pid\":} bundle=${state#*\"bundle\":}
pid=${pid#"${pid%%[0-9]*}"} bundle=${bundle#*\"}
pid=${pid%%[!0-9]*} bundle=${bundle%%\"*}
[ -n "$pid" ] && [ -d "$bundle" ] || fail "its runtime names no process and bundle"
group=$(sed -n 's/^0:://p' "/proc/$pid/cgroup")
[ "$group" != "$(sed -n 's/^0:://p' /proc/self/cgroup)" ] || fail "it has no cgroup v2 of its own"
file=/sys/fs/cgroup$group/cpuset.cpus note=$bundle/accel-cpus
[ -e "$file" ] || fail "cgroup $group lacks the cpuset controller of cgroup v2"
before=$(cat "$file")
[ -z "$before" ] || [ "$pid $before" = "$(cat "$note" 2>/dev/null)" ] ||
    fail "it has been given $before, by --cpuset-cpus or the kubelet's static policy"
echo "${before:+$before,}$cpus" >"$file" || fail "$file does not take them"
now=$(cat "$file") allowed=$(cat "$file.effective")
[ "$now" = "$allowed" ] || fail "its parent cgroup leaves it $allowed"
echo "$pid $now" >"$note"
"""


def hook(cpus: str) -> dict[str, Any]:
    """Return the CDI hook that confines a container to these CPUs."""
    return {
        "hookName": "createRuntime",
        "path": "/bin/sh",
        "args": ["sh", "-c", SCRIPT, "accel-cpuset", cpus],
        "env": ["PATH=/usr/bin:/bin"],
    }
