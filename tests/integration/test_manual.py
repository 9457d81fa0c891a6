"""The manual's Python examples run, and its links resolve."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.platforms import mark_slow

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [page if page.name == "README.md" else mark_slow(page) for page in PAGES if extract_examples(page)],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path):
    """The examples run in order in one process, after the page's optional prelude in manual/ defines their inputs."""
    prelude = Path(__file__).with_name("manual") / f"{page.stem.replace('-', '_')}.py"
    script = "\n".join([prelude.read_text() if prelude.exists() else "", *extract_examples(page)])
    if "cute.compile" in script and not find_spec("cutlass"):
        pytest.skip("needs the compiler")
    (tmp_path / "examples.py").write_text(script)
    environment = {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "GLOO_SOCKET_IFNAME": "lo"}
    if not torch.cuda.is_available() and "emulator.emulate(" not in script:
        environment["DSV4_EMULATE"] = "sm_90a"
    subprocess.run([sys.executable, "examples.py"], env=os.environ | environment, cwd=tmp_path, check=True)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target), f"{name}#{anchor}"
