"""Programs that Debian lacks, from conda-forge."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from tests.support.programs import unavailable


def conda_program(name, package):
    """The one on the PATH, or else `package`'s, which is installed once for each way of writing its version."""
    if path := shutil.which(name):
        return Path(path)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tailwatch"
    cache.mkdir(parents=True, exist_ok=True)
    prefix = cache / f"{name}-{hashlib.sha256(package.encode()).hexdigest()[:12]}"
    with (cache / "conda.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            if not (micromamba := shutil.which("micromamba")):
                unavailable(f"neither {name} nor micromamba, which would install it, is on the PATH")
            shutil.rmtree(prefix, ignore_errors=True)
            command = [micromamba, "create", "-yq", "-p", prefix, "--override-channels", "-c", "conda-forge", package]
            installed = subprocess.run(command, capture_output=True, text=True, check=False)
            if installed.returncode:
                unavailable(f"micromamba could not install {package}: {installed.stderr[-1000:]}")
            (prefix / "complete").touch()
    return prefix / "bin" / name
