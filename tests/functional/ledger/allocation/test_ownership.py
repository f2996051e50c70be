"""An instance belongs to one project. For a Nova server, that is the server's."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from accel.db import tables
from tests.support.api import ARQS, bind_patch, new_uuid, vgpu
from tests.support.interleaving import before_statement
from tests.support.quotas import set_quota
from tests.support.stand_in import StandIn
from tests.support.upgrade_check import upgrade_check

FAKE = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}
GUEST = {"hypervisor": "libvirt", "guest": "web"}
HOSTS = ("one", "two")


class Cloud:
    """Nova and Placement, which know each server's project."""

    def __init__(self):
        self.servers, self.down = {}, set()

    def __call__(self, request):
        kind, _, uuid = request.path.strip("/").partition("/")
        project = self.servers.get(uuid)
        if kind in self.down:
            return 503, {}
        if kind == "allocations":
            known = {"allocations": {"provider": {"resources": {}}}, "project_id": project}
            return 200, known if project else {"allocations": {}}
        if project:
            return 200, {"server": {"status": "ACTIVE", "tenant_id": project}}
        return 404, {"itemNotFound": {"message": f"Instance {uuid} could not be found."}}

    def server(self, project):
        self.servers[uuid := new_uuid()] = project
        return uuid


@pytest.fixture
def cloud():
    return Cloud()


@pytest.fixture
def rig(open_rig):
    with open_rig(hosts=HOSTS) as rig:
        yield rig


@pytest.fixture
def in_cloud(open_rig, cloud):
    with (
        closing(StandIn(cloud)) as server,
        open_rig(server.section("nova") + server.section("placement"), HOSTS) as rig,
    ):
        yield rig


def manager(rig, project):
    """A compute manager that is confined to a project."""
    return rig.api.with_headers({"X-Roles": "service,reader", "X-Project-Id": project})


def member(rig, project):
    """A member that may bind for itself."""
    set_quota(rig.api, {"FPGA": 4, "self_service": True}, project)
    return rig.api.with_headers({"X-Roles": "member", "X-Project-Id": project})


def nova(rig, project, role="member"):
    """Nova sends its user's token, and its own as the service token."""
    headers = {"X-Roles": role, "X-Project-Id": project, "X-Service-Roles": "service"}
    return rig.api.with_headers(headers)


def bind(rig, api, instance, groups=(FAKE,), **fields):
    profile = rig.api.profile(*groups)
    reply = api.try_bind(instance_uuid=instance, device_profile_name=profile, **fields)
    rig.settle()
    return reply


def patch(rig, api, instance, host="one"):
    made = api.expect(201, "POST", ARQS, {"device_profile_name": rig.api.profile(FAKE)})
    operations = bind_patch(rig.api.deployable(f"{host}_FakeDevice"), instance)
    reply = api.send("PATCH", ARQS, {made.json["arqs"][0]["uuid"]: operations})
    rig.settle()
    return reply


def evacuate(rig, instance):
    admin = nova(rig, "operators", "admin")
    admin.expect(204, "DELETE", f"{ARQS}?instance={instance}")
    assert patch(rig, admin, instance, "two").status == 202


def projects(rig, instance):
    """Of its requests, and of its VANs."""
    arqs = [
        each for each in rig.api.all("accelerator_requests") if each["instance_uuid"] == instance
    ]
    vans = rig.api.all("vans", f"instance={instance}")
    return [each["project_id"] for each in arqs], [each["project_id"] for each in vans]


def as_released(rig, van, project):
    """Store a VAN and its request under another project, as the first release might have."""
    arqs, vans = tables.arqs, tables.vans
    with rig.ledger.database.engine.begin() as connection:
        row = connection.execute(arqs.select().where(arqs.c.van_uuid == van["uuid"])).one()
        for table, uuid in (
            (arqs, row.uuid),
            (vans, van["uuid"]),
            (tables.bindings, row.binding_uuid),
        ):
            connection.execute(table.update().where(table.c.uuid == uuid), {"project_id": project})


@pytest.mark.short
@pytest.mark.parametrize("host", [None, *HOSTS])
def test_a_project_cannot_bind_onto_anothers_instance_and_learns_nothing_of_it(rig, host):
    instance, owner = new_uuid(), manager(rig, "red")
    binding = bind(rig, owner, instance, hostname="two").json

    refused = bind(rig, manager(rig, "blue"), instance, hostname=host)

    assert (refused.status, refused.json["code"]) == (409, "conflict")
    assert "belongs to another project" in refused.fault
    assert not {"red", "two", binding["uuid"]} & set(refused.fault.replace(";", " ").split())
    assert projects(rig, instance) == (["red"], ["red"])


def test_an_instance_is_free_once_its_project_has_released_it(rig):
    instance, owner = new_uuid(), manager(rig, "red")
    owner.release(bind(rig, owner, instance).json)

    assert bind(rig, manager(rig, "blue"), instance).json["project_id"] == "blue"


def test_what_an_admin_adds_is_the_projects_to_move_and_release(rig):
    instance, owner = new_uuid(), manager(rig, "red")
    bind(rig, owner, instance, hostname="one")
    bind(rig, rig.api, instance)
    assert projects(rig, instance) == (["red"] * 2, ["red"] * 2)

    for each in owner.all("bindings"):
        assert bind(rig, owner, instance, hostname="two", replaces=each["uuid"]).status == 202
    owner.expect(204, "POST", f"/v2/moves/{instance}/confirm")
    owner.expect(204, "DELETE", f"/v2/bindings?instance={instance}")
    rig.settle()

    assert projects(rig, instance) == ([], [])


def test_a_van_is_not_attached_to_another_projects_instance(rig):
    instance, other = new_uuid(), manager(rig, "blue")
    bind(rig, manager(rig, "red"), instance)
    path = f"/v2/vans/{bind(rig, other, new_uuid()).json['vans'][0]['uuid']}/attachment"

    other.expect(409, "PUT", path, {**GUEST, "guest_uuid": instance})
    other.expect(204, "PUT", path, {**GUEST, "guest_uuid": new_uuid()})


@pytest.mark.short
@pytest.mark.parametrize("claim", ["binding", "patch"])
def test_of_two_first_claims_on_different_hosts_only_one_project_wins(rig, claim):
    """The rival also gives up its first slot, so that no unique key catches the other.

    Known fault: two projects race for one instance, on different hosts. One wins; the other is
    refused.
    """
    red, blue = manager(rig, "red"), nova(rig, "blue", "service,reader")
    pair, single = rig.api.profile(FAKE, FAKE), rig.api.profile(FAKE)
    target, raced = rig.api.deployable("two_FakeDevice"), 0
    blocking = ("BEGIN IMMEDIATE", "INSERT INTO accel_arqs", "UPDATE accel_arqs")
    # InnoDB's check of a unique key locks the next VAN too, which must not be the paused claim's.
    rig.bind(vgpu("simgpu-small"), hostname="two")
    for number in range(30):
        instance, rivals = new_uuid(), []

        def claim_and_give_up_slot(instance=instance, rivals=rivals):
            made = red.try_bind(instance_uuid=instance, device_profile_name=pair, hostname="one")
            rivals.append(made.json)
            rig.api.expect(204, "DELETE", f"{ARQS}?arqs={made.json['arqs'][0]['uuid']}")

        def rival(work=claim_and_give_up_slot):
            with ThreadPoolExecutor(1) as pool:  # The API serves one request in a thread.
                pool.submit(work).result()

        arq = blue.expect(201, "POST", ARQS, {"device_profile_name": single}).json["arqs"][0]
        with before_statement(rig, number, rival, locks=blocking):
            if claim == "patch":
                reply = blue.send("PATCH", ARQS, {arq["uuid"]: bind_patch(target, instance)})
            else:
                fields = {"device_profile_name": single, "hostname": "two"}
                reply = blue.try_bind(instance_uuid=instance, **fields)

        assert (reply.status == 202) == (not rivals), reply.body
        assert projects(rig, instance)[0] == ["red" if rivals else "blue"]
        raced += len(rivals)
        rig.api.expect(204, "DELETE", f"{ARQS}?instance={instance}")
        rig.settle()
    assert raced or (claim, rig.ledger.database.engine.name) == ("patch", "sqlite")


@pytest.mark.parametrize("down", [(), ("servers",), ("servers", "allocations")])
def test_an_admins_evacuation_keeps_the_servers_project(in_cloud, cloud, down):
    rig, instance = in_cloud, cloud.server("red")
    assert patch(rig, nova(rig, "red"), instance).status == 202

    cloud.down = set(down)
    evacuate(rig, instance)

    assert projects(rig, instance) == (["red"], ["red"])


@pytest.mark.parametrize("down", [(), ("servers",)])
def test_an_admins_unshelve_needs_no_record_of_the_server(in_cloud, cloud, down):
    instance, cloud.down = cloud.server("red"), set(down)

    assert patch(in_cloud, nova(in_cloud, "operators", "admin"), instance).status == 202

    assert projects(in_cloud, instance) == (["red"], ["red"])


def test_a_patch_cannot_name_another_project_than_the_servers(in_cloud, cloud):
    api, (arq,) = in_cloud.api, in_cloud.api.arqs(FAKE)
    operations = bind_patch(api.deployable("one_FakeDevice"), cloud.server("red"))
    operations.append({"op": "add", "path": "/project_id", "value": "blue"})
    version = {"OpenStack-API-Version": "accelerator 2.1"}

    assert "project red" in api.expect(400, "PATCH", ARQS, {arq: operations}, version).fault


def test_a_server_without_accelerators_is_still_its_projects(in_cloud, cloud):
    rig, instance = in_cloud, cloud.server("red")

    assert bind(rig, manager(rig, "blue"), instance).status == 409
    assert bind(rig, rig.api, instance).json["project_id"] == "red"


@pytest.mark.parametrize("service", ["nova", "placement"])
def test_a_member_joins_no_server_of_another_project_even_in_an_outage(open_rig, cloud, service):
    instance = cloud.server("red")
    with closing(StandIn(cloud)) as server, open_rig(server.section(service)) as rig:
        assert bind(rig, member(rig, "blue"), instance).status == 409
        cloud.down = {"servers", "allocations"}
        assert bind(rig, member(rig, "blue"), instance).status == 503
        assert projects(rig, instance) == ([], [])


def test_a_member_does_not_get_a_server_that_is_evacuated_while_nova_is_away(in_cloud, cloud):
    rig, instance = in_cloud, new_uuid()
    patch(rig, nova(rig, "red"), instance)
    admin = nova(rig, "operators", "admin")
    admin.expect(204, "DELETE", f"{ARQS}?instance={instance}")
    assert bind(rig, member(rig, "blue"), instance, hostname="one").status == 202
    cloud.down = {"servers", "allocations"}

    assert patch(rig, admin, instance, "two").status == 202

    assert projects(rig, instance) == (["red"], ["red"])


@pytest.mark.parametrize("act", ["boot", "evacuate"])
def test_another_projects_binding_cannot_keep_a_server_from_its_devices(in_cloud, cloud, act):
    rig, instance, other = in_cloud, new_uuid(), manager(in_cloud, "blue")
    (van,) = bind(rig, other, instance, hostname="two").json["vans"]
    other.expect(204, "PUT", f"/v2/vans/{van['uuid']}/attachment", GUEST)
    cloud.servers[instance] = "red"

    if act == "boot":
        assert patch(rig, nova(rig, "red"), instance).status == 202
    else:
        evacuate(rig, instance)

    assert projects(rig, instance) == (["red"], ["red"])
    assert "arq.evicted" in [e["event"] for e in rig.api.all("history", f"van={van['uuid']}")]


def test_the_owners_own_attachment_is_not_overridden(in_cloud, cloud):
    rig, instance, owner = in_cloud, cloud.server("red"), manager(in_cloud, "red")
    (van,) = bind(rig, owner, instance).json["vans"]
    owner.expect(204, "PUT", f"/v2/vans/{van['uuid']}/attachment", GUEST)

    nova(rig, "red").expect(409, "DELETE", f"{ARQS}?instance={instance}")


def test_a_server_that_an_admin_evacuated_before_the_upgrade_gets_its_project(in_cloud, cloud):
    rig, instance = in_cloud, cloud.server("red")
    patch(rig, nova(rig, "red"), instance)
    as_released(rig, rig.api.all("vans")[0], "operators")

    rig.run("orphans")

    assert projects(rig, instance) == (["red"], ["red"])


@pytest.mark.parametrize("act", ["patch", "delete"])
def test_a_servers_own_requests_are_not_evicted_for_having_an_admins_project(in_cloud, cloud, act):
    rig, instance = in_cloud, cloud.server("red")
    patch(rig, nova(rig, "red"), instance)
    (van,) = rig.api.all("vans")
    rig.api.expect(204, "PUT", f"/v2/vans/{van['uuid']}/attachment", GUEST)
    as_released(rig, van, "operators")

    if act == "patch":
        assert "already has accelerator requests" in patch(rig, nova(rig, "red"), instance).fault
    else:
        nova(rig, "red").expect(409, "DELETE", f"{ARQS}?instance={instance}")

    assert rig.api.get(f"/v2/vans/{van['uuid']}")["state"] == "Ready"


def test_a_delete_that_is_refused_evicts_nothing(in_cloud, cloud):
    rig, instance, owner = in_cloud, cloud.server("red"), manager(in_cloud, "red")
    (own,), (other,) = (bind(rig, owner, instance).json["vans"] for _ in range(2))
    owner.expect(204, "PUT", f"/v2/vans/{own['uuid']}/attachment", GUEST)
    as_released(rig, other, "operators")

    nova(rig, "red").expect(409, "DELETE", f"{ARQS}?instance={instance}")

    assert rig.api.get(f"/v2/vans/{other['uuid']}")["state"] == "Ready"


def test_an_instance_that_two_projects_share_is_shown_until_an_admin_parts_them(rig):
    instance, owner, other = new_uuid(), manager(rig, "red"), manager(rig, "blue")
    own = bind(rig, owner, instance, hostname="one").json
    foreign = bind(rig, owner, instance).json
    as_released(rig, foreign["vans"][0], "blue")

    def shown(api):
        problems = (each for host in api.get("/v2/fleet")["hosts"] for each in host["problems"])
        return [each["detail"] for each in problems if each["kind"] == "shared"]

    assert bind(rig, other, instance).status == 409
    assert bind(rig, other, instance, hostname="two", replaces=foreign["uuid"]).status == 409
    assert bind(rig, owner, instance, hostname="two", replaces=own["uuid"]).status == 202
    refusal = owner.expect(409, "POST", f"/v2/moves/{instance}/confirm").fault
    assert "have an admin release them" in refusal
    assert foreign["uuid"] not in refusal
    assert f"instance {instance} of project red also has units of blue" in upgrade_check(rig)
    (detail,) = shown(rig.api)
    assert instance in detail
    assert shown(rig.api.with_headers({"X-Roles": "manager", "X-Project-Id": "green"})) == []

    rig.release(foreign)

    owner.expect(204, "POST", f"/v2/moves/{instance}/confirm")
    assert shown(rig.api) == []
    assert upgrade_check(rig) == ""
