"""Runs `openstack` commands and openstacksdk calls, all in one interpreter to save start-up time.

Each line of input is a JSON request, and is answered by one line of output.
"""

import inspect
import io
import json
import logging
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import entry_points
from unittest import mock

import openstack
from keystoneauth1.identity.base import BaseIdentityPlugin
from openstack.accelerator.v2 import Proxy
from openstackclient.accelerator.client import make_client
from openstackclient.common.clientmanager import ClientManager
from openstackclient.shell import OpenStackShell
from osc_lib.clientmanager import ClientCache

RESOURCES = []


def offered():
    commands = entry_points(group="openstack.accelerator.v2").names
    return {
        "commands": [name.removeprefix("accelerator_").replace("_", " ") for name in commands],
        "calls": [name for name, it in vars(Proxy).items() if callable(it) and name[0] != "_"],
    }


def command(arguments):
    out, err = io.StringIO(), io.StringIO()
    # A shell leaves behind its log handler, and its client with that client's microversion.
    logging.getLogger().handlers.clear()
    ClientManager.accelerator = ClientCache(make_client)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            status = OpenStackShell().run(arguments)
        except SystemExit as bad_usage:
            status = bad_usage.code
    return {"status": status, "out": out.getvalue(), "err": err.getvalue()}


def call(name, arguments, keywords):
    method = getattr(openstack.connect(cloud="envvars").accelerator, name)
    try:
        return {"result": encode(method(*map(decode, arguments), **keywords))}
    except openstack.exceptions.HttpException as error:
        return {"status": error.status_code, "message": str(error)}


def encode(result):
    """A resource gets a number, by which a later call can be given the very same object."""
    if inspect.isgenerator(result):
        return [encode(each) for each in result]
    if result is None:
        return None
    RESOURCES.append(result)
    return {**result.to_dict(computed=False), "resource": len(RESOURCES) - 1}


def decode(argument):
    return RESOURCES[argument["resource"]] if isinstance(argument, dict) else argument


def sending(service_token):
    """`openstack` has no option for a service token, so it is added beneath both clients."""
    plain = BaseIdentityPlugin.get_headers
    extra = {"X-Service-Token": service_token} if service_token else {}
    return mock.patch.object(
        BaseIdentityPlugin, "get_headers", lambda *given: {**plain(*given), **extra}
    )


def main():
    actions = {"offered": offered, "command": command, "call": call}
    for line in sys.stdin:
        request = json.loads(line)
        with sending(request.pop("service_token", None)):
            reply = actions[request.pop("action")](**request)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
