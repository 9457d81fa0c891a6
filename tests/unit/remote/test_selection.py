"""How fire_b200_test selects the runner of a file and the visible GPUs."""

import pytest

from dsv4.remote.host import gpus
from dsv4.remote.scripts import is_script


@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        ("x.py", "import dsv4", True),
        ("test_x.py", "print(1)", True),
        ("test_x.py", "import pytest\ntest_input = 1\nassert test_input == pytest.approx(1)", True),
        ("test_x.py", "from torch import testing\nfor i in range(2):\n    testing.assert_close(i, i)", True),
        ("test_x.py", "class TestShape:\n    size = 1\nprint(TestShape.size)", True),
        ("test_x.py", "def test_size(size): pass\ntest_size(8)", True),
        ("test_x.py", "def test_a(): pass\nif __name__ == '__main__':\n    pass", True),
        ("x.py", "def test_a(): pass\ndef test_b(): pass\ntest_a()", False),
        ("x.py", "if True:\n    async def test_a(): pass", False),
        ("x.py", "class TestA:\n    def test_a(self): pass", False),
        ("x.py", "import unittest\nclass Checks(unittest.TestCase): pass", False),
        ("x.py", "from base import test_a\nprint(1)", False),
        ("test_x.py", "from base import *", False),
        ("x_test.py", "test_a = make_test()", False),
    ],
)
def test_files_without_tests_are_scripts(tmp_path, name, source, expected):
    (tmp_path / name).write_text(source)
    assert is_script(tmp_path / name) is expected


QUERY_OUTPUT = ["0, GPU-aa11-00, B200, 580.65, 10.0", "1, GPU-aa22-00, B200, 580.65, 10.0"]
LIST_OUTPUT = [
    "GPU 0: B200 (UUID: GPU-aa11-00)",
    "GPU 1: B200 (UUID: GPU-aa22-00)",
    "  MIG 1g.23gb     Device  0: (UUID: MIG-cc33-00)",
    "  MIG 1g.23gb     Device  1: (UUID: MIG-dd44-00)",
]


@pytest.mark.parametrize(
    ("visible_devices", "expected"),
    [
        (None, ["0 GPU-aa11-00", "1 GPU-aa22-00"]),
        ("1, 0", ["1 GPU-aa22-00", "0 GPU-aa11-00"]),
        ("GPU-aa22-00", ["1 GPU-aa22-00"]),
        ("GPU-AA1,1", ["0 GPU-aa11-00", "1 GPU-aa22-00"]),
        ("MIG-dd44-00,MIG-cc", ["1 MIG-dd44-00", "1 MIG-cc33-00"]),
        ("MIG-GPU-aa2/3/0", ["1 MIG-GPU-aa22-00/3/0"]),
        ("0,-1,1", ["0 GPU-aa11-00"]),
        ("GPU-aa", []),
        ("MIG-ee", []),
        ("", []),
    ],
)
def test_cuda_visible_devices_is_parsed_as_cuda_does(monkeypatch, visible_devices, expected):
    monkeypatch.setattr(gpus, "_run_nvidia_smi", lambda option, *_: LIST_OUTPUT if option == "-L" else QUERY_OUTPUT)
    assert [f"{gpu.device_index} {gpu.uuid}" for gpu in gpus.list_visible_gpus(visible_devices)] == expected
