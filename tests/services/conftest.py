import pytest

from tests.support.servers import SERVERS


@pytest.fixture(scope="module", params=SERVERS)
def server(request):
    return request.param
