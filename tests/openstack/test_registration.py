"""The guide's commands that make accel's service user and catalog entry."""

from contextlib import ExitStack

import pytest

from tests.support.manual import Shell, commands

# `script` gives the commands a terminal, at which the password is typed until they end.
AT_A_TERMINAL = """
script -qec 'bash -e register.sh' /dev/null < <(while sleep 0.2; do echo "$OS_PASSWORD"; done)
"""


def admin_shell(cloud, home, **variables):
    """The lab's admin, with accel's commands and `openstack`."""
    shell = Shell(home, **cloud.admin.env, **variables)
    shell.env["PATH"] += f":{cloud.bin}"
    shell.env.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each run would compile OpenStack afresh.
    return shell


@pytest.mark.short
def test_the_user_gets_its_roles_and_the_catalog_its_endpoints(cloud, tmp_path):
    keystone, url = cloud.admin.identity, cloud.env["LAB_ACCELERATOR_URL"]
    script = commands("docs/guides/openstack.md", "Register the service")
    (tmp_path / "register.sh").write_text(script)

    def delete_all(kind):
        for each in keystone.get(f"/{kind}?name=accel").json()[kind]:
            keystone.delete(f"/{kind}/{each['id']}")

    with ExitStack() as undo:
        undo.callback(delete_all, "users")
        undo.callback(delete_all, "services")
        admin_shell(cloud, tmp_path, ENDPOINT=url).run(AT_A_TERMINAL)
        session = cloud.as_user("accel").session
        access = session.auth.get_access(session)

    assert {"service", "admin"} <= set(access.role_names)
    wanted = {"service_type": "accelerator", "service_name": "accel", "region_name": "RegionOne"}
    for interface in ("public", "internal"):
        assert access.service_catalog.get_urls(interface=interface, **wanted) == (url,)
