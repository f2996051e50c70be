"""The libvirt guide's profile. tests/kernel/virt/test_libvirt.py runs the rest with libvirtd."""

from tests.support.api import new_uuid
from tests.support.manual import Shell, commands


def test_the_profile_gives_a_domain_a_vgpu(site, tmp_path):
    shell, instance = Shell(tmp_path, ACCEL_URL=site.url), new_uuid()

    shell.run(commands("docs/guides/libvirt.md", "Make a profile"))

    site.client.bind(instance, "vgpu")
    assert [van.type for van in site.client.vans(instance)] == ["MDEV"]
