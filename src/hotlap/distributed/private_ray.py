"""The head of `cluster=local`. It prints Ray's address, and stops Ray when its standard input ends."""

import os
import sys
import tempfile
from pathlib import Path

MAX_PARENT_BYTES = 24  # Ray's sockets lie about 78 bytes below, and a socket's whole path may have 103 on macOS.


def main() -> None:
    parent = None if len(tempfile.gettempdirb()) <= MAX_PARENT_BYTES else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True) as folder:
        # Without this file in the home folder, Ray asks cloud metadata addresses where it runs.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = folder
        report = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        import ray

        try:
            ray.init("local", include_dashboard=False, resources={"TPU": 0}, log_to_driver=False, _temp_dir=folder)
            print(ray.get_runtime_context().gcs_address, file=report, flush=True)
            sys.stdin.read()
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
