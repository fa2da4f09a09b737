"""The service with a wall clock that runs fast, so that sealing and retention happen within seconds."""

import sys
import time
from datetime import datetime, timedelta

from tailwatch.config import load_settings
from tailwatch.server import serve

SPEED = 600

if __name__ == "__main__":
    first, started = datetime.fromisoformat(sys.argv[1]), time.monotonic()
    serve(load_settings(), clock=lambda: first + timedelta(seconds=SPEED * (time.monotonic() - started)))
