"""Connecting to a Ray cluster, or starting a private one."""

import importlib
import logging
import math
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotlap.distributed.cores import using_variables
from hotlap.distributed.launchers import search_path
from hotlap.distributed.processes import WorkerGroup
from hotlap.distributed.user_code import copy_user_code
from hotlap.errors import ConfigError, RunError, require_extra

STOP_SECONDS = 20.0
# No usage reports, and loopback in place of the address that a route to a public name server would have.
PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}


@dataclass(frozen=True)
class Cluster:
    """The address of a Ray cluster, on which it starts workers. It can be sent to other learners, to connect too."""

    address: str
    timeout: float
    private: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)  # for the processes that its actors host

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Connect, and send the user's code. A connection that the user's program has made is used as it is."""
        import ray

        if ray.is_initialized():
            yield
            return
        if self.address != "auto":
            self._await_port()
        # Ray would make 20 attempts at connecting, of about 40 s each.
        quiet = {"RAY_gcs_server_port_wait_time_s": "1", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
        with ExitStack() as stack:
            stack.enter_context(using_variables(quiet))
            stack.callback(ray.shutdown)
            code = {}
            if not self.private and "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:  # a submitted job has its own
                code["working_dir"] = stack.enter_context(tempfile.TemporaryDirectory())
                copy_user_code(Path(code["working_dir"]))
            try:
                with _sigterm_handler_kept():
                    ray.init(self.address, runtime_env=code, logging_level=logging.ERROR)
            except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                raise ConfigError(f"Can't connect to a Ray cluster at {self.address}: {error}") from None
            yield

    def _await_port(self) -> None:
        """Wait until the head listens, as one that was started a moment ago may not yet."""
        (host, _, port), deadline = self.address.rpartition(":"), time.monotonic() + self.timeout
        while True:
            try:
                return socket.create_connection((host.strip("[]"), int(port)), self.timeout).close()
            except (OSError, OverflowError) as error:
                if time.monotonic() > deadline or not isinstance(error, ConnectionRefusedError):
                    raise ConfigError(f"Can't connect to a Ray cluster at {self.address}: {error}.") from None
                time.sleep(0.5)

    @property
    def node_address(self) -> str:
        """This machine's address, as the other nodes know it."""
        import ray

        return ray.util.get_node_ip_address()

    def capacity(self, cpus: int, gpus: int) -> int:
        """Return how many workers of that size the cluster's nodes have room for."""
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return sum(int(min(each.get("CPU", 0) // cpus, each.get("GPU", 0) if gpus else math.inf)) for each in nodes)

    def start_workers(
        self, names: Sequence[str], cores: int, cpus: int, gpus: float, timeout: float, restarts: int
    ) -> WorkerGroup:
        """Start a worker for each name, which uses `cores` cores, and for which Ray reserves `cpus` and `gpus`.

        One that is silent for `timeout` seconds hangs. Each may be replaced `restarts` times.
        """
        from hotlap.distributed.ray_actors import Needs, RayWorkerGroup

        resources = {"num_cpus": cpus, "num_gpus": gpus}
        return RayWorkerGroup(names, Needs(cores, resources, self.variables, timeout, self.timeout, restarts))

    @contextmanager
    def reserved_gpu(self) -> Iterator[int]:
        """Reserve a GPU on this node for rank 0, so that no actor is given the same, and yield its index."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        class Holder:
            def gpu(self) -> str:
                return str(ray.get_gpu_ids()[0])  # This is a number, or a UUID.

        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        holder: Any = ray.remote(Holder).options(num_cpus=0, num_gpus=1, scheduling_strategy=here).remote()
        try:
            gpu = ray.get(holder.gpu.remote(), timeout=self.timeout)
        except ray.exceptions.RayError:
            ray.kill(holder)
            raise ConfigError(
                "The first learner runs where hotlap was started, and that node has no free GPU."
            ) from None
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        yield [name.strip() for name in visible.split(",")].index(gpu) if visible else int(gpu)


@contextmanager
def opened_cluster(address: str, timeout: float) -> Iterator[Cluster]:
    """Connect to the cluster at `address`, or start a private one if that is "local"."""
    require_extra("ray", "ray")
    with ExitStack() as stack:
        cluster = stack.enter_context(_private(timeout)) if address == "local" else Cluster(address, timeout)
        stack.enter_context(cluster.connected())
        yield cluster


@contextmanager
def _private(timeout: float) -> Iterator[Cluster]:
    """Start a private Ray in a process group of its own, which Ctrl-C doesn't reach, and which ends with this one."""
    with ExitStack() as stack:
        stack.callback(_reread_settings)
        stack.enter_context(using_variables(PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        errors = stack.enter_context(tempfile.TemporaryFile("w+"))
        head = subprocess.Popen(
            [sys.executable, "-P", "-m", "hotlap.distributed.private_ray"],
            env=os.environ | {"PYTHONPATH": search_path()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )
        stack.callback(_stop, head)
        import ray  # while the other process starts

        if ray.is_initialized():
            raise ConfigError("cluster=local starts a Ray of its own, but this program has one. Use cluster=auto.")
        _reread_settings()
        assert head.stdout is not None
        if not select.select([head.stdout], [], [], timeout)[0] or not (address := head.stdout.readline().strip()):
            errors.seek(0)
            raise RunError(f"A private Ray didn't start in {timeout:g} s (cluster_timeout).\n{errors.read()}".rstrip())
        yield Cluster(address, timeout, True, {"HOME": str(Path.home())})


def _reread_settings() -> None:
    """Make Ray read its environment variables again, which it otherwise does only when it is imported."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, not ray_constants.IS_WINDOWS_OR_OSX
    )
    _raylet = importlib.import_module("ray._raylet")
    _raylet.Config.initialize("")
    _raylet.AuthenticationTokenLoader.instance().reset_cache()


def _stop(head: subprocess.Popen[str]) -> None:
    with suppress(subprocess.TimeoutExpired):
        head.communicate(timeout=STOP_SECONDS)  # closes its input
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(head.pid, signal.SIGKILL)
    head.wait()


@contextmanager
def _sigterm_handler_kept() -> Iterator[None]:
    """Undo Ray's own handler, which would exit before the run has saved."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        with suppress(ValueError):  # only the main thread has handlers
            signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)
