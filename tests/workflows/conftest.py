import sys

import pytest

from workflows.peers import peer  # noqa: F401


@pytest.fixture(autouse=True)
def seeded_torch():
    """Or a model's weights would depend on the tests that came before."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
