"""Runs the speed benchmarks, one after the other. The machine should be idle.

With META_HARNESS_TEST_IMAGE naming a Docker image, the parts that need Docker run too.
`source .ci/docker` sets it, and `source .ci/harbor` adds the comparison with Harbor.
"""

import argparse
import os
import subprocess
import sys


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", metavar="DIR", help="a workspace with a real search, for the size on disk")
    parser.add_argument("--banking77", metavar="CSV", help="its train file, for the local model")
    options = parser.parse_args()
    image = os.environ.get("META_HARNESS_TEST_IMAGE")
    parts = [
        ["throughput"],
        ["apps"],
        ["streaming"],
        ["scale", *(["--real", options.real] if options.real else [])],
    ]
    parts += [
        [name] for name in ("startup", "release", "iteration", "viewer", "corpus", "cluster", "erasure")
    ]
    parts += [["memory"], ["waves"], ["commands"]]
    parts += [["year", "--labels", labels] for labels in "01"]
    parts += [["sandbox", image], ["shell", image]] if image else [["sandbox"]]
    parts += [["terminal", image]] if image and "META_HARNESS_HARBOR_PYTHON" in os.environ else []
    parts += [["local_model", options.banking77, "24"]] if options.banking77 else []
    failed = []
    for name, *arguments in parts:
        print(f"\n## {name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments]).returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
