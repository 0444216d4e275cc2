"""Each paper's page maps the paper to the code by name, and those names exist."""

import re
from importlib import import_module
from operator import attrgetter

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("page", sorted(ROOT.glob("projects/*/README.md")), ids=lambda page: page.parent.name)
def test_project_page_linked_names_exist_in_their_modules(page):
    links = re.findall(r"\[`([\w.]+)`\]\(\.\./\.\./(align_det/[\w/]+)\.py\)", page.read_text())
    assert len(links) > 5
    for name, path in links:
        module = import_module(path.replace("/", "."))
        assert attrgetter(name)(module).__module__ == module.__name__
