"""Each file in text/ has a command, the IR that goes in, and after `# gives` the IR that must come out."""

import pathlib
import re
import shlex

import attrs
import pytest

from tilecore import ir
from tilecore.cli import main
from tilecore.ir.printer import show


@pytest.mark.parametrize("path", sorted(pathlib.Path(__file__).with_name("text").glob("*.tir")), ids=lambda p: p.stem)
def test_a_pass_gives_the_text_that_its_file_expects(path, tmp_path, capsys):
    given, expected = path.read_text().split("# gives\n")
    (tmp_path / path.name).write_text(given)
    assert main(["opt", str(tmp_path / path.name), *shlex.split(re.search("^# opt (.*)", given, re.MULTILINE)[1])]) == 0
    got = attrs.evolve(ir.parse(capsys.readouterr().out), notes=(), history=None)
    assert show(got) == show(ir.parse(expected)) != show(ir.parse(given))
