"""The weigher under each Nova's names. tests/openstack runs it in the real scheduler."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from oslo_config import cfg


class Spec(SimpleNamespace):
    def __contains__(self, field):
        return field in vars(self)


@pytest.mark.parametrize(
    "function", ["get_auth_plugin", "get_service_user_token_auth_plugin"], ids=["nova32", "nova33"]
)
def test_hosts_are_ranked_with_the_users_token(monkeypatch, function):
    nova = mock.Mock()
    nova.service_auth = SimpleNamespace(**{function: lambda context: f"auth of {context}"})
    nova.scheduler.weights.BaseHostWeigher = object
    nova.accelerator.cyborg.get_device_profile_group_requester_id = lambda n, _: f"group{n}"
    nova.utils.get_ksa_adapter.return_value.post.return_value.json.return_value = {
        "scores": [0.25, 1]
    }
    modules = {"nova": nova, "nova.accelerator": nova.accelerator, "nova.scheduler": nova.scheduler}
    monkeypatch.setattr(cfg, "CONF", cfg.ConfigOpts())
    with mock.patch.dict(sys.modules, modules):
        weigher = importlib.import_module("accel.openstack.weigher").AcceleratorWeigher()
    hosts = [
        SimpleNamespace(obj=SimpleNamespace(allocation_candidates=[{"mappings": {"group0": [rp]}}]))
        for rp in ("first", "second")
    ]
    flavor = SimpleNamespace(extra_specs={"accel:device_profile": "gpu"})
    spec = Spec(flavor=flavor, num_instances=1, obj_context="alice")

    weights = weigher.weigh_objects(hosts, spec)

    assert weights == [0.25, 1]
    nova.utils.get_ksa_adapter.assert_called_once_with("accelerator", ksa_auth="auth of alice")
