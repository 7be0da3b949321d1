import os
import pathlib
import subprocess
import sys
import textwrap

import pytest

from tilecore import loading, targets
from tilecore.plugins import registry


class Site:
    """A folder of installed plugins, seen by this process and by those that it starts."""

    def __init__(self, path):
        self.path, self.modules = path, []

    def install(self, name, source=None, module=None):
        module = module or name
        metadata = self.path / f"{name}_dist-1.0.dist-info"
        metadata.mkdir()
        (metadata / "entry_points.txt").write_text(f"[console_scripts]\nx = y:z\n\n[tilecore]\n{name} = {module}\n")
        if source is not None:
            self.write(module, source)
        forget_plugins()

    def write(self, module, source):
        """The file looks as if it had been there since before this process began."""
        file = self.path / f"{module}.py"
        file.write_text("import attrs, tilecore, toy\nTILECORE_API = 1\n" + textwrap.dedent(source))
        os.utime(file, (loading.IMPORTED_AT - 10,) * 2)
        sys.path_importer_cache.pop(str(self.path), None)
        self.modules.append(module)

    def start(self, code, prefix=(), **env):
        command = [*prefix, sys.executable, "-B", "-c", "import tilecore, toy\n" + textwrap.dedent(code)]
        env = os.environ | {name: str(value) for name, value in env.items()}
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def run(self, code, prefix=(), **env):
        process = self.start(code, prefix, **env)
        output, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
        return output.strip()


def forget_plugins():
    registry.cache_clear()
    targets._IDENTITIES.clear()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The toy plugin, installed beside the real ones, and an empty cache."""
    site = Site(tmp_path / "site")
    site.path.mkdir()
    monkeypatch.syspath_prepend(site.path)
    monkeypatch.setenv("PYTHONPATH", f"{site.path}{os.pathsep}{pathlib.Path(__file__).parents[1]}", prepend=os.pathsep)
    monkeypatch.setenv("TILECORE_CACHE_DIR", str(tmp_path / "cache"))
    site.install("toy")
    yield site
    for module in site.modules:
        sys.modules.pop(module, None)
    forget_plugins()
