"""Commands, run as an operator runs them."""

import os
import subprocess

from tests.support.service import TAILWATCH


def tailwatch(*arguments, status=0, env=None, **options):
    command = [TAILWATCH, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done
