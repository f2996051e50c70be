"""The generated stubs are those of the .proto files. If not, run `make protos`."""

import importlib
import re
from pathlib import Path

import pytest

from accel.kube.kubelet import proto

SOURCES = sorted(Path(proto.__path__[0]).glob("*.proto"))


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_the_stubs_have_the_fields_and_methods_of_their_source(path):
    text = path.read_text()
    stubs = importlib.import_module(f"{proto.__name__}.{path.stem}_pb2").DESCRIPTOR

    assert f"package {stubs.package};" in text
    assert {
        name: re.findall(r"(\w+) = (\d+);", body)
        for name, body in re.findall(r"message (\w+) \{(.*?)\}", text, re.DOTALL)
    } == {
        name: [(field.name, str(field.number)) for field in message.fields]
        for name, message in stubs.message_types_by_name.items()
    }
    methods = [each.name for service in stubs.services_by_name.values() for each in service.methods]
    assert sorted(re.findall(r"rpc (\w+)", text)) == sorted(methods)
