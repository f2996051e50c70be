"""Everything that users may rely on, a fact to a line."""

import enum
import inspect
import re
from configparser import ConfigParser
from importlib import import_module, metadata

import click

from accel import errors
from accel.api import policy
from accel.api.app import ROUTES
from accel.api.http import openapi
from accel.cli.exit_status import ExitStatus
from tests.support.processes import ROOT, run

MODULES = ("accel.client", "accel.drivers", "accel.drivers.conformance", "accel.hypervisor")
PROTOCOL = ("__enter__", "__exit__", "__iter__", "__call__")


def names():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield from _member(f"{module.__name__}.{name}", getattr(module, name))


def _member(path, value):
    yield path
    if isinstance(value, enum.Enum):
        yield f"{path} = {value.value}"
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield from _calls(path, value)
    elif inspect.isclass(value):
        yield from _class(path, value)


def _class(path, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("accel.")]
    yield from (f"{path} is {base.__name__}" for base in ours[1:] if issubclass(base, Exception))
    if any("__init__" in vars(base) for base in ours) and not getattr(kind, "_is_protocol", False):
        yield from _calls(path, kind)
    fields = set(getattr(kind, "__dataclass_fields__", ()))
    yield from (f"{path}.{name}" for name in fields if not name.startswith("_"))
    for name in {name for base in ours for name in vars(base)} - fields:
        if name in PROTOCOL:
            yield f"{path}.{name}"
        elif not name.startswith(("_", "test_")):
            yield from _member(f"{path}.{name}", getattr(kind, name))
    # A new one would break every plugin that exists.
    if needed := sorted(getattr(kind, "__abstractmethods__", ())):
        yield f"{path} must have: {', '.join(needed)}"


def _calls(path, function):
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    needed = [p.name for p in given if p.default is p.empty and p.kind not in variadic]
    yield f"{path}({', '.join(needed)})"
    for place, each in enumerate(given, 1):
        where = f" in place {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
        yield f"{path} takes {each.name}{where}"


def commands():
    for script in metadata.distribution("accel").entry_points.select(group="console_scripts"):
        yield script.name
        if script.name != "accel-privsep":  # The agent alone starts it.
            main = script.load()
            if isinstance(main, click.Command):
                yield from _click(script.name, main)
    yield from _argparse("accel-manage")
    yield from _argparse("accel-status")
    yield from (f"exit {status.value} {status.name}" for status in ExitStatus)


def _click(path, command):
    yield path
    for each in command.params:
        if isinstance(each, click.Argument):
            yield f"{path} {each.name.upper()}"
        else:
            yield from (f"{path} {flag}" for flag in (*each.opts, *each.secondary_opts))
            yield from (f"{path} {each.opts[0]} {c}" for c in getattr(each.type, "choices", ()))
    for name, inner in getattr(command, "commands", {}).items():
        yield from _click(f"{path} {name}", inner)


def _argparse(*words):
    """From the usage line. The options of the top level are oslo's."""
    usage = run(*words, "--help").stdout.partition("\n\n")[0]
    assert usage.startswith("usage:"), words
    yield " ".join(words)
    if len(words) > 1:
        yield from (" ".join([*words, flag]) for flag in re.findall(r"--[\w-]+", usage))
    for listed in re.findall(r"\{([\w,-]+)\}", usage):
        for name in listed.split(","):
            yield from _argparse(*words, name)


def options():
    for entry in metadata.distribution("accel").entry_points.select(group="oslo.config.opts"):
        for section, opts in entry.load()():
            name = getattr(section, "name", section) or "DEFAULT"
            yield from (f"[{name}] {opt.dest}" for opt in opts)
    weigher = (ROOT / "accel/openstack/weigher.py").read_text()  # Importing it takes Nova.
    yield from (
        f"weigher {name}" for name in re.findall(r'(?:^class |Opt\(\s*")(\w+)', weigher, re.M)
    )
    yield from (f"policy {rule.name}" for rule in policy.list_rules())


def packaging():
    for group in ("accel.drivers", "accel.hypervisors"):
        found = metadata.distribution("accel").entry_points.select(group=group)
        yield from (f"{group} {each.name}" for each in found)
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    yield from (f"extra {name}" for name in setup["options.extras_require"])


def routes():
    document = openapi.build_document(ROUTES, "token")
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield route
            query = (each for each in operation["parameters"] if each.get("in") == "query")
            yield from (f"{route} ?{each['name']}" for each in query)
            fields = _fields(operation.get("requestBody"), document["components"]["schemas"])
            yield from (f"{route} body {name}" for name in fields)
    kinds = (each for each in vars(errors).values() if inspect.isclass(each))
    yield from (f"error {each.code}" for each in kinds if issubclass(each, errors.AccelError))


def _fields(schema, shared):
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
        if "$ref" in schema:
            yield from _fields(shared[schema["$ref"].rpartition("/")[2]], shared)
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        yield from _fields(part, shared)
