"""The contract holds on every path, also with several workers, and on every device with data."""

import pytest


@pytest.fixture(params=["embedded", "shared_memory", "http", "workers"])
def path(request):
    return request.param


@pytest.fixture(params=["shm", "disk"])
def device(request):
    return request.param
