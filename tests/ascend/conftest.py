import os

import pytest
from fetch_headers import FOLDER


@pytest.fixture
def pto(monkeypatch):
    """Huawei's headers: those that PTO_INCLUDE_DIR names, or else the pinned ones."""
    if not os.environ.get("PTO_INCLUDE_DIR"):
        if not FOLDER.is_dir():
            pytest.skip("needs the PTO headers, which tests/ascend/fetch_headers.py downloads")
        monkeypatch.setenv("PTO_INCLUDE_DIR", str(FOLDER))
