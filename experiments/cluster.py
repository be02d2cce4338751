"""A real Ray cluster of two nodes on loopback."""

import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import psutil

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With this off, Ray takes 127.0.0.1 as its address and does not look for a route to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_memory_monitor_refresh_ms": "0",
}


@contextmanager
def two_nodes() -> Iterator[Callable[[], None]]:
    """Gives a function that kills the second node."""
    with (
        patch.dict(os.environ, _QUIET),
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as scratch,
    ):
        os.environ["RAY_TMPDIR"] = scratch
        import ray
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 2**28}
        checks = {
            "health_check_initial_delay_ms": 0,
            "health_check_period_ms": 1000,
            "health_check_failure_threshold": 5,
        }
        cluster, handler = Cluster(), signal.getsignal(signal.SIGTERM)
        try:
            # Even without dashboard and usage statistics, this process would ask cloud metadata addresses where it is.
            with patch("ray._private.node.Node.start_api_server"):
                cluster.add_node(**node, include_dashboard=False, _system_config=checks)
            # Before the second node, which has the same address: Ray might attach this process to the one that dies.
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
            second = cluster.add_node(**node)

            def kill() -> None:
                raylet = psutil.Process(second.all_processes["raylet"][0].process.pid)
                for process in [raylet, *raylet.children(recursive=True)]:
                    process.kill()

            yield kill
        finally:
            ray.shutdown()
            cluster.shutdown()
            # Ray leaves its own handler behind, which would end a later test.
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def killing_after(count: int, kill: Callable[[], None]) -> Iterator[list[str]]:
    """Kills a node once `count` runs are stored. Gives the list of all that are written."""
    from gencallbacks._store.records import Record
    from gencallbacks._store.store import Store

    written, write = [], Store.write

    def watched(store: Store, record: Any) -> None:
        write(store, record)
        if not isinstance(record, Record):
            return
        written.append(record.job.name)
        if len(written) == count:
            kill()

    with patch.object(Store, "write", watched):
        yield written
