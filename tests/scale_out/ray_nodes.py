"""Runs two Ray nodes until SIGTERM. `ray start` joins a second node only by an address beyond loopback."""

import os
import signal
import sys
import tempfile
import time

from ray.cluster_utils import Cluster

NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2**30, "dashboard_agent_listen_port": 0}

if __name__ == "__main__":
    # Its sockets' paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        os.environ["RAY_TMPDIR"] = folder
        cluster = Cluster()
        try:
            head = {"gcs_server_port": int(sys.argv[1]), "include_dashboard": False, "no_monitor": True}
            cluster.add_node(**head, **NODE)
            cluster.add_node(**NODE)
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            print("ready", flush=True)
            while True:
                time.sleep(60)
        finally:
            cluster.shutdown()
