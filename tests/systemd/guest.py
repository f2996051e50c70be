"""A guest of the kernel lab that boots systemd, driven from the host through a serial port."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.chaos.servers import lasting_port
from tests.support.processes import ROOT

LAB = os.environ.get("ACCEL_TEST_KERNEL_LAB", ROOT / ".labs/kernel")
OUT = Path(os.environ.get("KERNEL_LAB_OUT", ROOT / "build/kernel/systemd"))
# The lab runs this at each boot. It runs a step for each line, and answers with the status.
# Exported variables last until the next boot, as in a terminal.
SHELL = """
modprobe virtio_console
until [ -c /dev/vport*p1 ]; do sleep 0.1; done
exec 3<>$(echo /dev/vport*p1)
echo 'export PATH=/usr/sbin:/usr/bin; cd /root/accel' >/run/session
echo booted >&3
while read -r _ <&3; do
    bash -eo pipefail -c '. /run/session; . $OUT/step; export -p >>/run/session' >$OUT/step.out 2>&1
    echo $? >&3
done
"""
NETWORK = """modprobe virtio_net
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up
"""
PROXY = "systemd-run -q --socket-property=ListenStream={} /lib/systemd/systemd-socket-proxyd {}"


class Guest:
    """`files` is laid over the guest's root.

    After `connect`, `api_port` on the host's loopback leads to accel's port on the guest's. The
    guest reaches nothing but the ports that `forward` gives it.
    """

    def __init__(self, stack, files):
        self.api_port, self._relays = lasting_port(), files.parent
        network = f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{self.api_port}-:8666"
        for port in (3306, 5672):
            network += f",guestfwd=tcp:10.0.2.100:{port}-cmd:{self._relays}/relay-{port}"
        ours, theirs = map(stack.enter_context, socket.socketpair())
        devices = f"""-netdev {network} -device virtio-net-pci,bus=pcie.0,netdev=net,romfile=
            -chardev socket,id=shell,fd={theirs.fileno()}
            -device virtio-serial-pci,bus=pcie.0,max_ports=2 -device virtserialport,chardev=shell"""
        settings = {"SYSTEMD": files, "OUT": OUT, "TIMEOUT": 3000, "QEMU_ARGS": devices}
        lab = subprocess.Popen(
            [ROOT / "tools/kernel-lab/kernel-lab", "run", LAB, "bash", "-c", SHELL],
            env=os.environ | {f"KERNEL_LAB_{key}": str(value) for key, value in settings.items()},
            cwd="/",
            pass_fds=[theirs.fileno()],
        )
        stack.callback(lab.wait)
        stack.callback(lab.terminate)
        theirs.close()
        self._socket = ours
        self._port = stack.enter_context(ours.makefile("rw"))
        self._wait_for_boot()
        stack.callback(self._keep_journal)

    def run(self, script, status=0):
        """Run the script as root with `bash -e`, check its status, and return its output."""
        self._send(script)
        found = self._port.readline()
        output = (OUT / "step.out").read_text()
        assert found == f"{status}\n", f"{script}\n{output}"
        return output

    def connect(self):
        """Bring up the network, which is down after each boot."""
        self.run(NETWORK + PROXY.format("10.0.2.15:8666", "127.0.0.1:8666"))

    def forward(self, ports):
        """Lead each port on the guest's loopback to its value on the host's, until a reboot."""
        for theirs, ours in ports.items():
            relay = self._relays / f"relay-{theirs}"
            relay.write_text(f"#!/bin/sh\nexec busybox nc 127.0.0.1 {ours}\n")
            relay.chmod(0o755)
            self.run(PROXY.format(f"127.0.0.1:{theirs}", f"10.0.2.100:{theirs}"))

    def reboot(self):
        self._send("systemctl start --no-block --job-mode=replace-irreversibly reboot.target")
        self._wait_for_boot()

    def _send(self, script):
        (OUT / "step").write_text(script)
        print(file=self._port, flush=True)

    def _wait_for_boot(self):
        self._socket.settimeout(400)  # A kernel that has panicked never answers.
        assert "booted\n" in self._port, f"The guest has stopped; see {OUT}/console.log"
        self._socket.settimeout(1200)

    def _keep_journal(self):
        with suppress(AssertionError, OSError):
            self.run("journalctl -o short-monotonic >$OUT/journal.log")
