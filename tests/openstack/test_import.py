"""The switch from real Cyborg to accel, under running servers, and accel-status."""

import json
import subprocess
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
import sqlalchemy as sa

from tests.openstack.cloud import Accel
from tests.support.api import eventually, new_uuid
from tests.support.processes import ROOT, free_port, run

GROUP = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}
KEPT = {
    "device_profiles": "uuid name description groups created_at",
    "devices": "uuid type vendor model hostname",
    "deployables": "uuid name rp_uuid num_accelerators driver_name",
    "accelerator_requests": "uuid state hostname device_rp_uuid instance_uuid project_id "
    "device_profile_name attach_handle_type attach_handle_uuid attach_handle_info",
}


class Successor(Accel):
    """Cyborg first, and then accel on Cyborg's own files and in its database."""

    def __init__(self, cloud, directory):
        super().__init__(cloud, directory)
        self.peer = cloud.directory / "cyborg"
        self.source = cloud.env["LAB_ACCELERATOR_DB_URL"]
        self.engine = sa.create_engine(self.source, poolclass=sa.NullPool)
        # Cyborg reads this too. The lab gives it the port as an argument.
        self.site = directory / "site.conf"
        self.site.write_text(
            f"[DEFAULT]\nstate_path = {directory}\n[api]\nport = {urlsplit(self.url).port}\n"
        )

    def start_cyborg(self):
        self.prepare()
        self.config = self.services.config = self.peer / "cyborg.conf"
        self._empty_database()
        self.stack.callback(self._empty_database)
        self.stack.callback(self.cyborg, "down")
        self.cyborg("up")

    def cyborg(self, command):
        done = subprocess.run(
            [ROOT / "tools/openstack-lab/peer-cyborg", command, self.cloud.directory],
            capture_output=True,
            text=True,
            env=self.cloud.environment(
                {"PEER_CONFIG": str(self.site), "PEER_HOSTS": " ".join(self.cloud.hosts)}
            ),
        )
        assert done.returncode == 0, done.stderr

    def rows(self):
        with self.engine.connect() as connection:
            return {
                name: set(connection.exec_driver_sql(f"SELECT * FROM {name}"))
                for name in sa.inspect(connection).get_table_names()
            }

    def records(self):
        return {
            kind: {
                each["uuid"]: {field: each[field] for field in fields.split()}
                for each in self.api.all(kind)
            }
            for kind, fields in KEPT.items()
        }

    def status(self, *more):
        files = [f"--config-file={file}" for file in (self.config, self.site, *more)]
        done = run("accel-status", *files, "upgrade", "check", "--json")
        assert "Traceback" not in done.stderr
        assert self.cloud.env["LAB_SERVICE_PASSWORD"] not in done.stdout + done.stderr
        return done.returncode, {c["check"]: c for c in json.loads(done.stdout)["checks"]}

    def _empty_database(self):
        with self.engine.connect() as connection:
            connection.exec_driver_sql("SET foreign_key_checks = 0")
            for name in sa.inspect(connection).get_table_names():
                connection.exec_driver_sql(f"DROP TABLE {name}")

    def start(self):
        self.services.files = [self.config, self.site]
        super().start()

    def _start_agent(self, host):
        return self.services.agent(host, (self.peer / f"{host}.conf").read_text())

    def _has_every_deployable(self):
        try:
            return not any(each["unavailable"] for each in self.api.all("deployables"))
        except OSError:
            return False


class Servers:
    def __init__(self, cloud, undo, profile):
        self.cloud, self.undo = cloud, undo
        self.owner, admin = cloud.as_user("demo-member").compute, cloud.admin.compute
        size = {"name": new_uuid(), "ram": 64, "vcpus": 1, "disk": 1}
        self.flavor = admin.post("/flavors", json={"flavor": size}).json()["flavor"]["id"]
        undo.callback(admin.delete, f"/flavors/{self.flavor}")
        specs = {"extra_specs": {"accel:device_profile": profile}}
        admin.post(f"/flavors/{self.flavor}/os-extra_specs", json=specs)

    def boot(self):
        wish = {"name": "guest", "flavorRef": self.flavor, "networks": "none"}
        wish["imageRef"] = self.cloud.env["LAB_IMAGE_ID"]
        uuid = self.owner.post("/servers", json={"server": wish}).json()["server"]["id"]
        self.undo.callback(self.delete, uuid)
        self._wait_until_active(uuid)
        return uuid

    def reboot(self, uuid):
        self.owner.post(f"/servers/{uuid}/action", json={"reboot": {"type": "HARD"}})
        self._wait_until_active(uuid)
        actions = self.owner.get(f"/servers/{uuid}/os-instance-actions").json()["instanceActions"]
        assert [each["message"] for each in actions if each["action"] == "reboot"] == [None]

    def delete(self, uuid):
        path = f"/servers/{uuid}"
        self.owner.delete(path, raise_exc=False)
        eventually(lambda: self.owner.get(path, raise_exc=False).status_code == 404, 200)

    def _wait_until_active(self, uuid):
        def active():
            shown = self.owner.get(f"/servers/{uuid}").json()["server"]
            assert shown["status"] != "ERROR", shown.get("fault")
            return shown["status"] == "ACTIVE" and not shown["OS-EXT-STS:task_state"]

        eventually(active, 200)


@pytest.fixture(scope="module")
def switched(cloud, tmp_path_factory):
    accel = Successor(cloud, tmp_path_factory.mktemp("switch"))
    with accel.stack, ExitStack() as undo:
        accel.start_cyborg()
        accel.servers = Servers(cloud, undo, accel.api.profile(GROUP))
        accel.old_servers = [accel.servers.boot() for _ in range(2)]
        accel.old_records, accel.old_providers = accel.records(), cloud.child_providers()
        accel.cyborg("down")
        accel.old_rows = accel.rows()

        arguments = ["--config-file", accel.site, "import-cyborg", "--from", accel.source]
        assert "requests: 2 would be imported" in accel.manage(*arguments, "--dry-run")
        assert accel.rows() == accel.old_rows
        assert "requests: 2 imported" in accel.manage(*arguments)
        accel.start()
        eventually(lambda: {van["offer"] for van in accel.api.all("vans")} == {"fake"})
        eventually(lambda: all(is_published(cloud, d) for d in accel.api.all("deployables")))
        yield accel


def is_published(cloud, deployable):
    """Its provider stays reserved until the conductor has seen the host return."""
    shown, path = deployable["placement"], f"/resource_providers/{deployable['rp_uuid']}"
    stock = cloud.admin.placement.get(f"{path}/inventories").json()["inventories"]["FPGA"]
    return shown and shown["offer"] and not (shown["fault"] or stock["reserved"])


def test_servers_keep_their_handles_and_free_them_on_delete(cloud, switched):
    api, servers = switched.api, switched.servers
    for server in switched.old_servers:
        servers.reboot(server)

    assert switched.records() == switched.old_records
    assert {name: each["uuid"] for name, each in cloud.child_providers().items()} == {
        name: each["uuid"] for name, each in switched.old_providers.items()
    }

    newcomer = servers.boot()
    assert len({(van["hostname"], van["position"]) for van in api.all("vans")}) == 3

    for server in (*switched.old_servers, newcomer):
        servers.delete(server)

    def idle(deployable):
        path, placement = f"/resource_providers/{deployable['rp_uuid']}", cloud.admin.placement
        stock = placement.get(f"{path}/inventories").json()["inventories"]["FPGA"]
        used = placement.get(f"{path}/usages").json()["usages"]["FPGA"]
        free = deployable["offers"][0]["free"]
        return (stock["total"], stock["reserved"], used, free) == (16, 0, 0, 16)

    eventually(lambda: not api.all("accelerator_requests") and not api.all("vans"))
    eventually(lambda: all(map(idle, api.all("deployables"))))
    rows = switched.rows()
    assert {name: rows[name] for name in rows if not name.startswith("accel_")} == switched.old_rows
    assert "accel_vans" in rows


def test_every_check_passes_on_cyborgs_configuration(switched):
    status, checks = switched.status()

    assert status == 0, checks
    assert (
        " ".join(checks)
        == "Configuration Database Broker Drivers Drives FPGA memory Policy Bindings Placement Nova"
    )
    assert "PCI and MDEV" in checks["Nova"]["details"]


@pytest.mark.parametrize("service", ["Placement", "Nova"])
def test_a_service_that_is_out_of_reach_fails_its_own_check(switched, tmp_path, service):
    config = tmp_path / "closed.conf"
    config.write_text(f"[{service.lower()}]\nendpoint_override = http://127.0.0.1:{free_port()}\n")

    status, checks = switched.status(config)

    assert status == 2
    assert [name for name, check in checks.items() if check["result"]] == [service]
    assert checks[service]["details"].startswith(f"{service} is not available")
