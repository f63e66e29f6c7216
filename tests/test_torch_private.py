"""A private name of torch can go in any release. These tests say which one has."""

import ast
import functools
import re
from pathlib import Path

import torch

from samplewise import torch_private

PRIVATE = re.compile(r"_[A-Za-z]\w*")


def private_names(file):
    """Of attributes, and of the strings that `getattr` takes."""
    for node in ast.walk(ast.parse(file.read_text())):
        name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
        if isinstance(name, str) and PRIVATE.fullmatch(name) and not name.endswith("_"):
            yield name


def test_every_private_name_is_still_in_torch():
    missing = set(private_names(Path(torch_private.__file__))) - set(dir(torch))
    for file in Path(torch.__file__).parent.rglob("*.py*"):
        if missing and file.suffix in (".py", ".pyi"):
            text = file.read_text(errors="replace")
            missing = {name for name in missing if name not in text or not re.search(rf"\b{name}\b", text)}
    assert not missing


def test_every_dotted_path_resolves():
    paths = set(re.findall(r"\btorch((?:\.\w+)*\._\w+)", Path(torch_private.__file__).read_text()))
    gone = [
        path
        for path in paths
        if not functools.reduce(lambda at, name: getattr(at, name, 0), path.split(".")[1:], torch)
    ]
    assert paths and not gone


def test_no_other_file_uses_torchs_private_modules():
    files = [each for each in Path(torch_private.__file__).parent.rglob("*.py") if each.name != "torch_private.py"]
    assert not [file.name for file in files if re.search(r'(?<!")\btorch(\.\w+)*\._[A-Za-z]', file.read_text())]
