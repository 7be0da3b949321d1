import pytest
from ascend_kit import Toolkit


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    for name in ("BISHENG_HOME", "PTO_INCLUDE_DIR", "ASCEND_TOOLKIT_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    monkeypatch.setenv("BISHENG_HOME", str(tmp_path / "cann"))
    monkeypatch.setenv("TILECORE_CACHE_DIR", str(tmp_path / "cache"))
    return Toolkit(tmp_path / "cann")
