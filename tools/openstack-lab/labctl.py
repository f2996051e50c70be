"""labctl.py STEP [ARGUMENT...]: the setup steps that would each cost a slow start-up in shell."""

import os
import sys
import time

import openstack
import sqlalchemy

ENV = os.environ


def server_url(database):
    url = sqlalchemy.make_url(ENV["LAB_DB_URL"]).set(database=database)
    return url.render_as_string(hide_password=False).replace("%2F", "/")


def sql(statement):
    with sqlalchemy.create_engine(server_url("")).connect() as connection:
        connection.exec_driver_sql(statement)


def create_databases(record, *names):
    """Fail on a name that is taken, and record only what was made here."""
    for name in names:
        sql(f"CREATE DATABASE `{name}` CHARACTER SET utf8")
        with open(record, "a") as file:
            print(name, file=file)
    print(server_url("@NAME@").replace("%40NAME%40", "@NAME@"))


def drop_databases(*names):
    for name in names:
        sql(f"DROP DATABASE IF EXISTS `{name}`")


def connect():
    return openstack.connect(cloud="envvars")


def identity(*endpoints):
    keystone, password = connect().identity, ENV["OS_PASSWORD"]

    def user(name, project, *roles):
        made = keystone.create_user(name=name, password=password, domain_id="default")
        for role in roles:
            keystone.assign_project_role_to_user(project, made, keystone.find_role(role))

    service = keystone.create_project(name="service", domain_id="default")
    for name in ("nova", "placement", "glance", ENV["LAB_SERVICE_USER"]):
        user(name, service, "admin", "service")
    demo = keystone.create_project(name="demo", domain_id="default")
    for role in ("reader", "member", "manager"):
        user(f"demo-{role}", demo, role)
    for endpoint in endpoints:
        kind, url = endpoint.split("=", 1)
        made = keystone.create_service(name=kind, type=kind)
        for interface in ("public", "internal"):
            keystone.create_endpoint(
                service_id=made.id, interface=interface, url=url, region_id="RegionOne"
            )


def samples():
    cloud = connect()
    cloud.compute.create_flavor(id="1", name="tiny", ram=64, vcpus=1, disk=1)
    image = cloud.image.post(
        "/images",
        json={
            "id": ENV["LAB_IMAGE_ID"],
            "name": "blank",
            "visibility": "public",
            "disk_format": "raw",
            "container_format": "bare",
        },
        raise_exc=True,
    ).json()
    cloud.image.put(
        f"/images/{image['id']}/file",
        data=bytes(1024),
        raise_exc=True,
        headers={"Content-Type": "application/octet-stream"},
    )


def await_providers(count, resource_class, trait):
    """Succeed once that many providers have the trait and a free unit."""
    placement = connect().placement
    query = f"/resource_providers?resources={resource_class}:1&required={trait}"
    for _ in range(10):
        # A custom trait is a 400 until its first provider is reported.
        reply = placement.get(query, microversion="1.18")
        if reply.ok and len(reply.json()["resource_providers"]) >= int(count):
            return
        time.sleep(1)
    sys.exit(1)


STEPS = (create_databases, drop_databases, identity, samples, await_providers)

if __name__ == "__main__":
    {step.__name__: step for step in STEPS}[sys.argv[1]](*sys.argv[2:])
