import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def golden():
    return Path(__file__).parent / "golden" / "visdial"


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("VLFAST_TEST_DATA")
    if not folder:
        pytest.skip("VLFAST_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()
