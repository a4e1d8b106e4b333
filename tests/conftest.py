import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def assets():
    return Path(os.environ["CDFSL_TEST_ASSETS"])
