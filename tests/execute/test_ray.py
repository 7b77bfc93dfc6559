"""The Ray executor, on a cluster that the test starts on loopback."""

import os
import subprocess
import sys
import tempfile

import pytest
from support import HANG_SECONDS, ROOT, free_port

pytestmark = pytest.mark.heavy


def test_ray_actors_give_the_batches_of_an_inline_run(tmp_path):
    # Otherwise Ray would ask cloud providers where it runs, and a public address for its own.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "no_grpc_proxy": "127.0.0.1",
    }
    env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    with tempfile.TemporaryDirectory() as short:  # Its sockets' paths have a limit.
        folders = ROOT / "tests", ROOT / "tests/execute", *filter(None, [env.get("PYTHONPATH")])
        env |= {**quiet, "RAY_TMPDIR": short, "PYTHONPATH": os.pathsep.join(map(str, folders))}
        command = [sys.executable, ROOT / "tests/jobs/on_ray.py", free_port()]
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=HANG_SECONDS
        )
    assert done.returncode == 0, done.stderr
