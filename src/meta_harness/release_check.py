"""The documented name of the regression check."""

from meta_harness.release.check import check_release

__all__ = ["check_release"]
