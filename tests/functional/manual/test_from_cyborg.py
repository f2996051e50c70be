"""The commands of the guide to migrating, on a database with Cyborg's tables and simulated cards.

tests/openstack/test_import.py makes the switch from a real Cyborg.
"""

from accel.sim.named_machines import DEFAULT, NAMED
from tests.support.api import eventually
from tests.support.cyborg import Cyborg
from tests.support.manual import Shell, commands, simulated


def test_a_servers_vgpu_is_rehearsed_imported_and_ready(tmp_path):
    cyborg = Cyborg(tmp_path / "cyborg.db")
    handle = cyborg.mdev(cyborg.gpu(NAMED[DEFAULT]().gpus[0].address), "simgpu-small")
    cyborg.arq(handle)
    state = tmp_path / ".local/state/accel"  # Where `accel serve` keeps its database.
    state.mkdir(parents=True)
    config = f"[DEFAULT]\nhost = one\n[database]\nconnection = sqlite:///{state}/accel.db\n"
    config += f"[api]\nauth_strategy = token\ntoken_file = {state}/token\n"  # There is no cloud.
    (tmp_path / "cyborg.conf").write_text(config)
    shell = Shell(tmp_path, DB_URL=cyborg.url)

    rehearsed = shell.run(commands("docs/guides/from-cyborg.md", "Rehearse")).stdout
    imported = shell.run(commands("docs/guides/from-cyborg.md", "Import")).stdout

    assert "requests: 1 would be imported" in rehearsed
    assert "requests: 1 imported, 0 imported earlier" in imported
    with simulated(tmp_path, config=config):
        eventually(lambda: "simgpu-small" in shell.run("accel van list --format json").stdout)
        shown = shell.run(commands("docs/guides/from-cyborg.md", "Start and check")).stdout
    (van,) = (line for line in shown.splitlines() if handle.uuid[:8] in line)
    assert "Ready" in van
