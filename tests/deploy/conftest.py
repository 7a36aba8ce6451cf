import pytest
from containers import available_engine

from harness import ROOT


@pytest.fixture(scope="session")
def engine():
    with available_engine() as engine:
        yield engine


@pytest.fixture(scope="session")
def image(engine):
    with engine.built(ROOT / "Dockerfile") as tag:
        yield tag
