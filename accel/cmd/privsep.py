"""accel-privsep: the privileged helper, which an agent starts through sudo.

oslo.privsep's own launcher takes its configuration, its log file and the module to import from
its caller. This one takes only a socket, so a sudo rule need not police its arguments.
"""

import os
import signal
import socket
import stat
import struct
import sys
from typing import Any

from oslo_config import cfg
from oslo_privsep import comm, daemon

from accel.drivers import privileged
from accel.drivers.host_access import tools
from accel.drivers.nvidia import kernel_log, nodes, nvml

CALLS = frozenset(
    f"{module.__name__}.{name}"
    for module in (privileged, kernel_log, nodes, nvml)
    for name, value in vars(module).items()
    if privileged.context.is_entrypoint(value)
)
USAGE = ["--privsep_context", privileged.context.pypath, "--privsep_sock_path"]


class Channel(comm.ServerChannel):
    """Refuses calls that are not in CALLS. The daemon would import any module that a call names."""

    def __next__(self) -> Any:
        while True:
            number, message = super().__next__()
            if message[0] != comm.Message.CALL or message[1] in CALLS:
                return number, message
            refusal = tools.refusal(f"calling {message[1]}")
            self.send((number, (comm.Message.ERR.value, "builtins.PermissionError", refusal.args)))


class Daemon(daemon.Daemon):
    def loop(self) -> None:
        # It starts with no umask, so a late import would leave bytecode that anyone could replace.
        os.umask(0o022)
        super().loop()
        self.thread_pool.shutdown()
        # The agent takes the socket's closing for this process's end. Python would close it early.
        os._exit(0)


def connect(path: str, user: int) -> socket.socket:
    """Connect to the socket only if it belongs to `user`: root could reach any service's."""
    found = os.lstat(path)
    if stat.S_ISSOCK(found.st_mode) and found.st_uid == user:
        channel = socket.socket(socket.AF_UNIX)
        channel.connect(path)
        # The path may have been swapped since the first look.
        _, peer, _ = struct.unpack(
            "iII", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        if peer == user:
            return channel
        channel.close()
    raise tools.refusal(f"{path}, which is not a socket of user {user}")


def main() -> None:
    if sys.argv[1:-1] != USAGE:
        sys.exit("accel-privsep: an agent starts this command; it takes no arguments of yours.")
    try:
        channel = Channel(connect(sys.argv[-1], privileged.caller_uid()))
    except OSError as error:
        sys.exit(f"accel-privsep: {error}")
    cfg.CONF([], default_config_files=[], default_config_dirs=[], use_env=False)
    # It ends when the agent closes the socket, and not when sudo closes its terminal.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if os.fork() == 0:  # The agent waits for the command to end.
        daemon.replace_logging(daemon.PrivsepLogHandler(channel))
        Daemon(channel, privileged.context).run()
