import pytest


@pytest.fixture
def store(open_store):
    """It is shared with other tests, so its limits go with the test."""
    yield open_store()
    keeper = open_store()
    for limit in keeper.limits():
        keeper.set_limit(limit.prefix, None)
    keeper.delete_prefix("")
