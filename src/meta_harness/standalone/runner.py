"""A folder that 0.2.0 exported prefers an installed meta-harness to its own copy, and imports this name."""

from meta_harness.release.standalone import Standalone as Standalone
