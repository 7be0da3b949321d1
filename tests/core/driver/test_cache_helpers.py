"""The key follows a third party's code into its helpers."""

import os
import shutil
import subprocess
import sys
import textwrap
import zipfile

import attrs
import pytest
import toy

import tilecore
from tilecore import dependencies, ir, loading
from tilecore.dependencies import Survey, UnreadableError, imports_of

PASS = """
class Mine:
    name, phase = "mine", tilecore.Phase.OPTIMIZE

    def __call__(self, kernel, ctx):
        return kernel.noting([tilecore.ir.Note("mine", value())])

def show():
    report = tilecore.compile(toy.fill(), pipeline=tilecore.Pipeline.default("toy").adding(Mine())).report
    print(report.cache_hit, *(note.message for note in report.notes if note.source == "mine"))
"""
BY_PATH = """
import importlib.util, os
spec = importlib.util.spec_from_file_location("loose", os.path.dirname(__file__) + "/elsewhere/a-file.py")
loose = importlib.util.module_from_spec(spec)
spec.loader.exec_module(loose)
"""


def write(folder, files):
    """The files look as if they had been there since before this process began."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
        os.utime(folder / name, (loading.IMPORTED_AT - 10,) * 2)


def python(*arguments, **options):
    done = subprocess.run([sys.executable, "-B", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_scripts_pass_follows_each_kind_of_helper_and_hits_after_a_move(site, tmp_path):
    helpers = ["sibling.py", "space/deep/leaf.py", "elsewhere/a-file.py"]
    value = "def value():\n import sibling\n from other.lazy import far\n return sibling.V + far() + loose.V\n"
    files = {
        "main.py": f"import tilecore, toy\n{BY_PATH}{value}{PASS}show()",
        "other/__init__.py": "",
        "other/lazy.py": "import importlib\ndef far(): return importlib.import_module('space.deep.leaf').V",
    }
    write(app := tmp_path / "app", files | dict.fromkeys(helpers, "V = 'a'"))
    assert python(app / "main.py") == "False aaa"
    for helper, expected in zip(helpers, ("baa", "bba", "bbb"), strict=True):
        write(app, {helper: "V = 'b'"})
        assert python(app / "main.py") == f"False {expected}"
    write(app, {"unrelated.py": "V = 1"})
    assert python(shutil.move(app, tmp_path / "moved") / "main.py") == "True bbb"


def test_a_plugins_helper_counts_under_the_default_pipeline(site):
    site.install("extra", "def late(): import helper")
    code = "print(tilecore.compile(toy.fill(), target='toy').report.cache_hit)"
    site.write("helper", "V = 1")
    assert [site.run(code), site.run("import helper\n" + code)] == ["False", "True"]
    site.write("helper", "V = 2")
    assert site.run(code) == "False"


def test_the_helper_of_a_statement_in_the_kernel_counts(site):
    source = """
        import helper
        @attrs.frozen
        class Set(tilecore.ir.Composite):
            dst: tilecore.ir.Region
            def effects(self): return self.expand()[0].effects()
            def expand(self): return (tilecore.ir.Fill(self.dst, tilecore.ir.build.const(helper.V)),)
    """
    code = """
        import statement
        body = lambda launch: (statement.Set(launch.body[0].dst),)
        kernel = tilecore.compile(tilecore.ir.visit.map_launch_bodies(toy.fill(), body), target="toy")
        print(kernel.report.cache_hit, "2.5" in kernel.get_kernel_source())
    """
    site.write("statement", source)
    site.write("helper", "V = 1.5")
    assert [site.run(code), site.run(code)] == ["False False", "True False"]
    site.write("helper", "V = 2.5")
    assert site.run(code) == "False True"


def test_a_kernel_with_a_local_class_is_never_cached(site):
    @attrs.frozen
    class Local(ir.Composite):
        def effects(self):
            return ()

        def expand(self):
            return ()

    kernel = ir.visit.map_launch_bodies(toy.fill(), lambda launch: (*launch.body, Local()))
    _, again = (tilecore.compile(kernel, target="toy").report for _ in range(2))
    assert not again.cache_hit and "Local is not defined at the top level" in again.notes[-1].message


def test_an_edit_under_a_running_process_neither_hits_nor_is_stored(site):
    site.write("mine", f"import helper\ndef value(): return helper.V\n{PASS}")
    site.write("helper", "V = 'a'")
    code = """
        import helper, importlib, mine, os, pathlib
        mine.show(), mine.show()
        pathlib.Path(helper.__file__).write_text("V = 'b'")
        os.utime(helper.__file__, (1, 1))
        mine.show(), importlib.reload(helper), mine.show()
    """
    assert site.run(code).splitlines() == ["False a", "True a", "False a", "False b"]
    assert site.run("import mine; mine.show()") == "False b"


def test_a_pass_with_no_file_is_never_cached(site):
    assert site.run(f"def value(): return 'a'\n{PASS}show(), show()").splitlines() == ["False a", "False a"]


def test_making_a_key_imports_no_helper(site):
    site.write("mine", f"def value(): return 'a'\ndef unused(): import distutils, helper, torch.nn\n{PASS}")
    site.write("helper", "")
    code = "import mine, sys; mine.show(); print({'setuptools', 'helper', 'torch'} & sys.modules.keys())"
    assert site.run(code).splitlines() == ["False a", "set()"]


def test_a_reloaded_module_of_the_core_misses(site):
    shutil.copytree(os.path.dirname(tilecore.__file__), site.path / "tilecore")
    code = """
        import importlib, tilecore.text
        def show(): print(tilecore.compile(toy.fill(), target="toy").report.cache_hit)
        show(), show()
        with open(tilecore.text.__file__, "a") as file: file.write("# edited")
        importlib.reload(tilecore.text), show()
    """
    assert site.run(code, PYTHONSAFEPATH=1).split() == ["False", "True", "False"]


def test_a_helper_that_only_the_running_pass_can_find_is_never_stale(site, tmp_path):
    value = f"def value():\n import sys; sys.path.append({str(tmp_path / 'late')!r}); import late\n return late.V"
    site.write("mine", value + PASS)
    for letter in "ab":
        write(tmp_path, {"late/late.py": f"V = '{letter}'"})
        assert site.run("import mine; mine.show()") == f"False {letter}"


@pytest.mark.parametrize(
    "source",
    [
        "import a, wanted.part as b  # comment",
        "if x: import wanted",
        "x = 1; import wanted; y = 2",
        "import a, \\\r\n  wanted\r\n",
        "from wanted.part import (\n a,  # (b)\n)",
        "from wanted import *",
        "importlib.import_module(\n 'wanted.part')",
        "__import__('wanted', fromlist=['a'])",
        "NAME = 'wanted'\nimport_module(NAME)",
        "import_module(f'wanted.{part}')",
        "from importlib import import_module as load\nload('wanted')",
    ],
)
def test_each_spelling_of_an_import_is_found(source):
    assert "wanted" in {name.partition(".")[0] for name in imports_of(source)}


def test_prose_strings_and_relative_imports_are_not_imports():
    assert imports_of("'''We\nimport the data\n'''\nfrom . import a\nfrom .b import c\nimport_module('d'), 'e'") == {
        "d"
    }


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (path := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(path)
    return path


def survey(folder, files=(), **held):
    """That of a module which imports `library`, after writing some files."""
    write(folder, {"root.py": "def f(): import library.part", **dict(files)})
    sys.path_importer_cache.pop(str(folder), None)
    return Survey([{"__name__": "root", "__file__": str(folder / "root.py"), **held}], set(), {"tilecore"})


@pytest.mark.parametrize(
    "name", ["library.py", "library.abi3.so", "library/part.py", "library/x/y.abi3.so", "library/part.pyc"]
)
def test_each_form_of_module_is_covered(folder, name):
    first, second, third = (survey(folder, {name: text}).digest for text in ("1", "2", "1"))
    assert first == third != second


def test_a_sibling_that_hides_a_standard_module_is_covered(folder):
    assert len({survey(folder, {"library.py": "import this", "this.py": text}).digest for text in "12"}) == 2


def test_a_small_library_is_read_but_its_strings_are_not_taken_for_modules(folder):
    files = {"library.py": "import needed\nimport_module(name), 'notes'", "needed.py": "1", "notes.py": "1"}
    first = survey(folder, files).digest
    assert survey(folder, {"notes.py": "2"}).digest == first != survey(folder, {"needed.py": "2"}).digest


def test_data_counts_but_the_cache_and_circular_links_do_not(folder, monkeypatch):
    monkeypatch.setenv("TILECORE_CACHE_DIR", str(folder / "library/kernels"))
    first = survey(folder, {"library/__init__.py": "", "library/table.json": "1"}).digest
    (folder / "library/loop").symlink_to(folder / "library")
    assert survey(folder, {"library/kernels/entry": ""}).digest == first
    assert survey(folder, {"library/table.json": "2"}).digest != first


def test_a_large_package_is_read_unless_it_is_installed(folder):
    files = {f"library/m{k}.py": "import beyond" for k in range(dependencies.LARGE_FILES + 1)}
    assert survey(folder, files | {"beyond.py": "1"}).digest != survey(folder, {"beyond.py": "2"}).digest

    def installed(version, hashed):
        for old in folder.glob("*.dist-info"):
            shutil.rmtree(old)
        record = "".join(f"{name},sha256={hashed},13\n" for name in files) + f"../../bin/tool,sha256={folder},1\n"
        write(folder, {f"another_name-{version}.dist-info/RECORD": record})
        os.utime(folder, ns=(0, hash((version, hashed)) % 10**18))
        return survey(folder).digest

    first = installed(1, "a")
    assert survey(folder, {"beyond.py": "3", "library/m0.py": "edited"}).digest == first
    assert len({first, installed(2, "a"), installed(2, "b")}) == 3


@pytest.mark.parametrize("held", ["function", "Class", "Class()", "[function]", "{1: Class().method}", "cached"])
def test_what_was_loaded_by_path_is_found_through_any_value(folder, held):
    text = "import functools\ndef function(): import far\ncached = functools.cache(function)\n"
    text += "class Class:\n def method(self): pass"
    write(folder.parent, {"loose.py": text})
    namespace = {"__name__": "unregistered", "__file__": str(folder.parent / "loose.py")}
    exec(text, namespace)
    value = eval(held, namespace)
    assert len({survey(folder, {"far.py": text}, value=value).digest for text in "12"}) == 2


@pytest.mark.parametrize("package", ["library", "library.part"])
def test_an_editable_install_is_covered(folder, tmp_path, monkeypatch, package):
    from setuptools.command.editable_wheel import _finder_template

    namespaces = {"library": []} if "." in package else {}
    finder = {}
    exec(_finder_template("placeholder", {package: str(tmp_path / "source")}, namespaces), finder)
    for name in ("meta_path", "path_hooks"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    finder["install"]()
    assert len({survey(folder, {"../source/__init__.py": text}).digest for text in "12"}) == 2


def test_a_helper_in_an_archive_is_an_obstacle(folder, monkeypatch):
    with zipfile.ZipFile(folder / "all.zip", "w") as archive:
        archive.writestr("library.py", "")
    monkeypatch.syspath_prepend(folder / "all.zip")
    with pytest.raises(UnreadableError, match="library"):
        survey(folder)


def test_bytecode_from_before_an_edit_counts_as_an_edit(folder):
    import py_compile

    write(folder, {"library.py": "V = 1"})
    os.utime(folder / "library.py", (1000.1, 1000.1))
    os.utime(
        py_compile.compile(folder / "library.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP),
        (1000.2, 1000.2),
    )
    assert not survey(folder).is_edited
    dependencies._FILES.clear()
    os.utime(folder / "library.py", (1000.3, 1000.3))
    assert survey(folder).is_edited
