"""The release that speed is measured against, taken from git and run with this environment's libraries."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

BASELINE = os.environ.get("BASELINE", "7d2f13c")
ROOT = Path(__file__).parents[1]
PACKAGES = ("service", "pipelines", "dashboards")


def releases(folder):
    """The name and the environment variables of this tree, and then of the baseline. `BASELINE=` leaves that out."""
    trees = {"Tailwatch": ROOT}
    if BASELINE:
        archive = subprocess.run(["git", "archive", BASELINE, *PACKAGES], cwd=ROOT, check=True, stdout=subprocess.PIPE)
        trees[BASELINE] = folder / "baseline"
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(trees[BASELINE], filter="data")
        subprocess.run([sys.executable, "-m", "compileall", "-q", trees[BASELINE]], check=True)
    return {
        name: {"PYTHONPATH": os.pathsep.join(str(tree / package) for package in PACKAGES)}
        for name, tree in trees.items()
    }
