"""Which source files the kernel cache key covers."""

import pytest

from dsv4.runtime import sources

FILES = {
    "dsv4/__init__.py": "from dsv4.exported import Keys\nfrom dsv4.unrelated import warmup",
    "dsv4/exported.py": "",
    "dsv4/unrelated.py": "",
    "dsv4/kernels/__init__.py": "",
    "dsv4/kernels/sibling.py": "",
    "dsv4/common/__init__.py": "from .constants import TILE_N",
    "dsv4/common/constants.py": "",
    "torch/__init__.py": "",
}
COMMON_FILES = {"common/__init__.py", "common/constants.py"}


def clear_caches():
    for function in (sources.find_source_file, sources._read_source, sources._list_imports):
        function.cache_clear()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch", set()),
        ("from . import sibling", {"kernels/sibling.py"}),
        ("from .sibling import *", {"kernels/sibling.py"}),
        ("from ..common import TILE_N", COMMON_FILES),
        ("import dsv4.common.constants as constants", COMMON_FILES),
        ("class A:\n  def f(self):\n    from dsv4 import common", COMMON_FILES),
        ("if x:\n  pass\nelse:\n  import dsv4.kernels.sibling", {"kernels/sibling.py"}),
        ("try:\n  pass\nexcept E:\n  from . import sibling", {"kernels/sibling.py"}),
        ("from dsv4 import Keys", {"exported.py"}),
        ("import dsv4 as library\nlibrary.Keys", {"exported.py"}),
    ],
)
def test_imports_are_followed(tmp_path, monkeypatch, request, source, expected):
    for name, text in (FILES | {"dsv4/kernels/kernel.py": source}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sources, "ROOT", tmp_path)
    clear_caches()
    request.addfinalizer(clear_caches)
    names = {str(path.relative_to(tmp_path / "dsv4")) for path in sources.list_source_files("dsv4.kernels.kernel")}
    assert names == {"__init__.py", "kernels/__init__.py", "kernels/kernel.py"} | expected
