from contextlib import ExitStack

import pytest
import yaml

from accel.sim import named_machines
from tests.support import kube
from tests.support.kubelets import Site


@pytest.fixture
def site_of(open_rig, caplog):
    """Opens a site with the shipped classes, whose one host is the given machine."""

    def opened(machine):
        config = f"enabled_drivers = {', '.join(named_machines.drivers(machine))}\n"
        for section, specs in named_machines.device_specs(machine).items():
            config += f"[{section}]\n" + "".join(f"device_spec = {each}\n" for each in specs)
        rig = stack.enter_context(open_rig(config, hosts=()))
        rig.start_agent(machine=machine)
        site = Site(rig, stack)
        for each in yaml.safe_load_all((kube.MANIFESTS / "device-class.yaml").read_text()):
            site.k8s.add("deviceclasses", each)
        return site

    with ExitStack() as stack:
        yield opened
    assert not [record for record in caplog.get_records("call") if record.exc_info]
