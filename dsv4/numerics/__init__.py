"""Numerical validation: error metrics, generated inputs, saved cases and their diagnosis. See docs/bisecting.md."""

from dsv4.numerics.cases.case import CannotJudge
from dsv4.numerics.cases.files import load_case
from dsv4.numerics.recording import capture, replay

__all__ = ["CannotJudge", "capture", "load_case", "replay"]
