"""The manual's Python examples run, and its links lead somewhere."""

import re

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = {page: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE) for page in PAGES}


def name_of(page):
    return str(page.relative_to(ROOT))


# The porting page's examples need a model to port; its own test supplies one.
@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLES[page] and page.stem != "porting"], ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in EXAMPLES[page]:
        exec(compile(example, str(page), "exec"), names)
    if page.name == "README.md":
        assert names["trainer"].evaluate(names["batches"])["loss"] < 0.1


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_exist(page):
    for target, heading in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
