"""Every use of an interface that Ray does not promise to keep.

pyproject.toml holds Ray to the releases on which these are tested. Check each of them before raising that limit.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.actor import ActorHandle

HEAD_NODE = {"node:__internal_head__": 0.001}  # as a task's resources


def call_in_actor(actor: ActorHandle, function: Callable, *arguments: Any, name: str = "") -> ray.ObjectRef:
    """Runs `function(instance, *arguments)` in an actor, as its next task."""
    method = actor.__ray_call__.options(name=name) if name else actor.__ray_call__
    return method.remote(function, *arguments)


def ping(actor: ActorHandle) -> ray.ObjectRef:
    return actor.__ray_ready__.remote()


@contextmanager
def single_host_addresses() -> Iterator[None]:
    """Ray takes loopback as its address. It read the variable for that when it was imported."""
    from ray._private import ray_constants

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def data_parallel_trainer() -> Any:
    """Ray Train's trainer class, without a framework's setup of ranks and devices."""
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    return DataParallelTrainer


def running_serve_client() -> Any:
    """None if Serve is not running on this cluster."""
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False)


def keep_serve_replica_on_loopback() -> None:
    """Once a replica has started, Serve opens a gRPC port for it on every interface, and has no setting for that."""
    from ray.serve._private import replica

    if add_port := getattr(replica, "add_port_to_grpc_server", None):
        replica.add_port_to_grpc_server = lambda server, at: add_port(server, at.replace("[::]", "127.0.0.1"))


class ServesOwnApp:
    """A Serve replica that answers with `app`, an ASGI application that it builds when it starts."""

    app: Any

    def __serve_build_asgi_app__(self) -> Any:
        return self.app
