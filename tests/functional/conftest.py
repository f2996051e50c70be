from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.support.api import Api
from tests.support.guests import open_site
from tests.support.reply_schemas import check_reply
from tests.support.rig import Rig
from tests.support.servers import ReusedDatabases


@pytest.fixture(autouse=True, scope="package")
def replies_fit_their_schemas():
    """Check every reply that a test gets through `Api` against the OpenAPI document."""
    send = Api.send

    def send_and_check(self, method, path, *arguments, **keywords):
        reply = send(self, method, path, *arguments, **keywords)
        check_reply(method, path, reply.status, reply.body)
        return reply

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Api, "send", send_and_check)
        yield


@pytest.fixture(scope="session")
def open_rig(request, tmp_path_factory):
    """A rig on the database that --database names, with one host unless told otherwise."""
    server = request.config.getoption("database")

    @contextmanager
    def opened(config="", hosts=("one",)):
        with ExitStack() as stack:
            url = None if server == "sqlite" else stack.enter_context(databases.borrow())
            rig = stack.enter_context(closing(Rig(tmp_path_factory.mktemp("rig"), url, config)))
            for host in hosts:
                rig.start_agent(host)
            yield rig

    with ReusedDatabases(server) as databases:
        yield opened


@pytest.fixture
def rig(open_rig):
    with open_rig() as rig:
        yield rig


@pytest.fixture
def api(rig):
    return rig.api


@pytest.fixture
def hardware(rig):
    return rig.hardware["one"]


@pytest.fixture
def site(open_rig):
    with open_site(open_rig) as site:
        yield site
