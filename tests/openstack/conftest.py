import pytest

pytest.register_assert_rewrite("tests.openstack.cloud")

from tests.openstack.cloud import Accel, Cloud  # noqa: E402


@pytest.fixture(scope="session")
def cloud(no_outside_service):
    return Cloud()


@pytest.fixture(scope="module")
def accel(cloud, tmp_path_factory):
    with Accel(cloud, tmp_path_factory.mktemp("accel")) as deployed:
        yield deployed
