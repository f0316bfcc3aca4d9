"""Runs a Ray cluster on loopback until it is killed. Each node has a type of GPU in name only, and its own cache."""

import os
import sys
import time
from pathlib import Path

from ray.cluster_utils import Cluster

folder, cluster = Path(sys.argv[1]), Cluster()
for kind in ("A100", "L4"):
    os.environ |= {"NODE": kind, "TRITON_BUILDER_CACHE": str(folder / kind)}
    head = {"include_dashboard": False} if kind == "A100" else {}
    resources = {f"accelerator_type:{kind}": 1}
    cluster.add_node(num_cpus=2, num_gpus=0, resources=resources, object_store_memory=10**8, **head)
(folder / "address").write_text(cluster.address)
time.sleep(3600)
