"""One node of the tests' cluster, which lasts until its input closes. With an address, it joins.

It starts as the product's own local Ray does, on loopback and with nothing that looks outside.
"""

import os
import sys

from inferry.cluster import head


def join(address):
    os.environ.update(head.PRIVATE_ENV | head.LEAN_ENV)
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings = RayParams(
        gcs_address=address,
        num_cpus=1,
        resources=head.NO_TPU,
        object_store_memory=2**27,
        include_log_monitor=False,
    )
    return Node(settings)


try:
    if len(sys.argv) > 2:
        node = join(sys.argv[2])
        print(node.node_id, flush=True)
    else:
        print(head.start_ray(sys.argv[1], 1), flush=True)
    sys.stdin.read()
finally:
    head.kill_descendants()
    os._exit(0)
