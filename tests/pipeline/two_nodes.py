"""Runs a Ray cluster on loopback until it is killed. Each node has a type of GPU in name only, and its own cache."""

import os
import socket
import sys
import time
from pathlib import Path

from ray.cluster_utils import Cluster

folder, cluster = Path(sys.argv[1]), Cluster()
with socket.create_server(("127.0.0.1", 0)) as free:
    client_port = free.getsockname()[1]
for kind in ("A100", "L4"):
    os.environ |= {"NODE": kind, "TRITON_BUILDER_CACHE": str(folder / kind)}
    head = {"include_dashboard": False, "ray_client_server_port": client_port} if kind == "A100" else {}
    resources = {f"accelerator_type:{kind}": 1}
    cluster.add_node(num_cpus=2, num_gpus=0, resources=resources, object_store_memory=10**8, **head)
(folder / "from outside").write_text(f"ray://127.0.0.1:{client_port}")
(folder / "address").write_text(cluster.address)
time.sleep(3600)
