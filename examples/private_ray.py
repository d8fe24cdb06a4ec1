"""Starts a Ray cluster on this machine that contacts nothing else. A real program would just call `ray.init()`."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_NAMESPACE = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def _leave_the_network():
    """Where the system allows it, run this program again in a network namespace that has only loopback."""
    if "PRIVATE_RAY_NAMESPACE" in os.environ:
        return
    for command in (_NAMESPACE, [_NAMESPACE[0], "-r", *_NAMESPACE[1:]]):
        with contextlib.suppress(OSError):
            if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
                sys.stdout.flush()
                os.execvpe(
                    command[0],
                    [*command, sys.executable, *sys.orig_argv[1:]],
                    {**os.environ, "PRIVATE_RAY_NAMESPACE": "1"},
                )


@contextlib.contextmanager
def private_ray():
    """Enter it before importing Ray."""
    _leave_the_network()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Without this file Ray asks the clouds' metadata addresses where it runs, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        import ray
        from ray import serve

        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
        try:
            yield
        finally:
            try:
                serve.shutdown()
            finally:
                ray.shutdown()
