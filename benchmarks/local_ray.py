"""A Ray cluster on this machine alone, for the benchmark and the tests."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray to loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@contextmanager
def local_ray(**options: Any) -> Iterator[Any]:
    """Start Ray on loopback, with `options` for `ray.init`. Ray must not be imported yet."""
    with mock.patch.dict(os.environ, _PRIVATE):
        import ray.data
        from ray._private import node, ray_constants

        if ray_constants.ENABLE_RAY_CLUSTER:
            raise RuntimeError("Ray was imported too early to be kept to loopback.")
        # Even with no dashboard and no statistics, that process asks for cloud metadata.
        with mock.patch.object(node.Node, "start_api_server"):
            ray.init("local", include_dashboard=False, object_store_memory=2**28, **options)
        try:
            ray.data.DataContext.get_current().enable_progress_bars = False
            yield ray
        finally:
            ray.shutdown()
