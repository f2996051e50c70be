import pytest

from tests.chaos.fleet import open_fleet


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    """Each test leaves every process running, and nothing bound."""
    with open_fleet(tmp_path_factory.mktemp("chaos")) as fleet:
        yield fleet
