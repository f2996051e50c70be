"""The guide's commands that make accel's service user and catalog entry."""

import subprocess
from contextlib import ExitStack

import pytest

from tests.support.commands import at_terminal
from tests.support.manual import Shell, commands


def run_typing_the_password(shell, script):
    """`openstack` asks for a password only at a terminal."""
    env = shell.env | {"PYTHONDONTWRITEBYTECODE": ""}
    with at_terminal("bash", "-e", "-c", script, env=env, stdout=subprocess.DEVNULL) as terminal:
        for prompt in ("User Password:", "Repeat User Password:"):
            terminal.wait_for(prompt)
            terminal.type(f"{env['OS_PASSWORD']}\n")
        assert terminal.child.wait() == 0, terminal.shown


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

    def delete_all(kind):
        for each in keystone.get(f"/{kind}?name=accel").json()[kind]:
            keystone.delete(f"/{kind}/{each['id']}")

    with ExitStack() as undo:
        undo.callback(delete_all, "users")
        undo.callback(delete_all, "services")
        run_typing_the_password(admin_shell(cloud, tmp_path, ENDPOINT=url), script)
        session = cloud.as_user("accel").session
        access = session.auth.get_access(session)

    assert {"service", "admin"} <= set(access.role_names)
    wanted = {"service_type": "accelerator", "service_name": "accel", "region_name": "RegionOne"}
    for interface in ("public", "internal"):
        assert access.service_catalog.get_urls(interface=interface, **wanted) == (url,)
