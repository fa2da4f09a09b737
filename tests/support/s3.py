"""A real S3 server, SeaweedFS, on loopback. Import `s3` into a conftest to get the fixture."""

import json
import signal
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tailwatch.archive.bucket import open_bucket
from tailwatch.errors import ArchiveError
from tailwatch.options import ArchiveOptions
from tests.support.conda import conda_program
from tests.support.programs import free_port, running, wait_for

PACKAGE = "seaweedfs>=4.18,<5"
BUCKET, ACCESS_KEY, SECRET_KEY = "telemetry", "test-access-key", "only-for-this-test"
PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class S3Server:
    def __init__(self, folder):
        self.folder = folder
        self._program = conda_program("weed", PACKAGE)
        self._ports = {}
        while len(set(self._ports.values())) < len(PORTS):
            self._ports = {name: free_port() for name in PORTS}
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "data").mkdir(parents=True)
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._running = ExitStack()
        self.process = None

    def start(self):
        flags = {
            "dir": "data", "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false",
            "master.peers": "none", "master.volumeSizeLimitMB": 256, "volume.max": 32, "volume.preStopSeconds": 0,
            "s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0, **self._ports,
        }  # fmt: skip
        command = [self._program, "server", *(f"-{name}={value}" for name, value in flags.items())]
        started = running(command, self.folder / "weed.log", self._ports["s3.port"], cwd=self.folder)
        self.process = self._running.enter_context(started)
        # An administrator's first write creates the bucket.
        wait_for(self._takes_a_write)

    def stop(self):
        """As a crash does. A clean stop takes many seconds."""
        if self.process:
            self.process.kill()
        self._running.close()
        for part in ("filer", "s3"):
            for socket in Path("/tmp").glob(f"seaweedfs-{part}-{self._ports[f'{part}.port']}.sock"):
                socket.unlink()

    @contextmanager
    def frozen(self):
        """It takes connections and answers none. Once it thaws it carries out requests whose senders gave up."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def options(self, **changes):
        """The settings of a new, empty archive."""
        return {
            "url": f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}",
            "endpoint": f"http://127.0.0.1:{self._ports['s3.port']}",
            "region": "us-east-1",
            "access_key": ACCESS_KEY,
            "secret_key": SECRET_KEY,
            **changes,
        }

    def _takes_a_write(self):
        with suppress(ArchiveError):
            return open_bucket(ArchiveOptions(**self.options())).create("probe", b"x" * 2**16)


def archive_environment(options):
    variables = {f"TAILWATCH_ARCHIVE__{name.upper()}": str(value) for name, value in options.items()}
    return variables | {"AWS_EC2_METADATA_DISABLED": "true"}


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    try:
        server.start()
        yield server
    finally:
        server.stop()
