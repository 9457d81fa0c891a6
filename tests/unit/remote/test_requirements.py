import pytest

from dsv4.remote import tree
from dsv4.remote.host.job import Stop


@pytest.mark.parametrize("text", ["", "project = 1", "[project]", "[project]\ndependencies = 'torch'"])
def test_setup_installs_only_a_list_of_requirements(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(Stop, match="needs a list"):
        tree.read_requirements(tmp_path, with_compiler=True)
