"""The trial of two hosts on one machine, which needs the servers but not the guest."""

import pytest

from tests.chaos.servers import lasting_port
from tests.support.manual import Shell, commands
from tests.support.processes import ROOT


@pytest.mark.short
@pytest.mark.timeout(900)
def test_two_hosts_run_on_one_machine_and_leave_nothing(backends, tmp_path):
    script = commands("docs/install.md", "The database and the broker", "Two hosts on one machine")
    script += """
        trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
        until [ "$(accel host list 2>&1 | grep -cE '^(one|two) ')" = 2 ]; do
            [ $SECONDS -lt 400 ] || { tail $T/*.log; false; }
            sleep 2
        done
    """
    script += commands("docs/install.md", "Use the two hosts", "End the trial")
    script += "mariadb -e 'SHOW DATABASES' >left; rabbitmqctl list_vhosts >>left"
    example = (ROOT / "etc/examples/cluster.conf").read_text()
    port = lasting_port()
    example = example.replace(":5672/", f":{backends.ports[5672]}/").replace("8666", str(port))
    example = example.replace("127.0.0.1/", f"127.0.0.1:{backends.ports[3306]}/")
    (tmp_path / "etc/examples").mkdir(parents=True)
    (tmp_path / "etc/examples/cluster.conf").write_text(example)

    done = Shell(tmp_path).run(backends.clients + script.replace("8666", str(port)))

    assert "is Bound on two" in done.stdout
    assert "accel" not in (tmp_path / "left").read_text()
