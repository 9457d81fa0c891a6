"""The output options that the benchmark commands share."""

from importlib.util import find_spec
from pathlib import Path

from dsv4.cli.terminal import exit_with_error


def check_output_paths(
    has_source: bool, json_path: Path | None, plot_path: Path | None, markdown_path: Path | None = None
) -> None:
    """Exit before anything is measured if an output could not be written afterwards."""
    outputs = [("--json", json_path, ""), ("--plot", plot_path, ".svg"), ("--markdown", markdown_path, ".md")]
    for option, path, suffix in outputs:
        if path and not path.parent.is_dir():
            exit_with_error(f"{option} names a file in {path.parent}, which is not a directory")
        if path and suffix and path.suffix.lower() != suffix:
            exit_with_error(f"{option} is {path}, but must name a {suffix} file")
    if has_source and json_path:
        exit_with_error("--from times nothing, so there are no new results for --json")
    if plot_path and not find_spec("matplotlib"):
        exit_with_error("--plot needs matplotlib: pip install 'dsv4[plot]'")
