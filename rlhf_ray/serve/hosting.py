"""Puts a model on Ray Serve, and takes it off again.

A cluster has one Serve, with one address. A policy and a reward model have different routes, so they can share it.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray import serve

from ..cluster import ray_internals
from ..errors import JobError, RunError
from .options import ServeOptions
from .ports import check_port
from .target import ServedModel

_QUIET = {"log_level": "ERROR", "enable_access_log": False}
_DRAIN_SECONDS = 10  # that requests in flight get, when the server is stopped
_SPARE_REQUESTS = 64  # that Serve lets through beyond our limit, so that we refuse them in OpenAI's words
_CONTROLLER_VARIABLES = {
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # by default, a proxy that takes 15 s to start is killed
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve warns of its own calls
}
_CONTROLLER = {"runtime_env": {"env_vars": _CONTROLLER_VARIABLES}}


class _Host(ray_internals.ServesOwnApp):
    """The replica: one copy of the model, on one device."""

    def __init__(self, target: ServedModel, options: ServeOptions, device: str) -> None:
        import torch

        from .loading import load_app

        node = next(n for n in ray.nodes() if n["NodeID"] == ray.get_runtime_context().get_node_id())
        torch.set_num_threads(max(1, int(node["Resources"].get("CPU", 1))))  # Ray's default is one
        if node["NodeManagerAddress"] == "127.0.0.1":
            ray_internals.keep_serve_replica_on_loopback()
        self.asgi_app = load_app(target, options, device)

    def check_health(self) -> None:
        if not self.asgi_app.service.healthy:
            raise RunError("The engine has stopped.")


@contextmanager
def deployed(target: ServedModel, options: ServeOptions) -> Iterator[str]:
    """Yields the URL once it answers. Other applications on the cluster are left as they are."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    gpu = _takes_gpu(options.device)
    _check_address(target, options)
    deployment = serve.deployment(
        serve.ingress()(_Host),
        name=_role(target),
        ray_actor_options={"num_cpus": 0, "num_gpus": int(gpu)},
        max_ongoing_requests=options.max_requests + _SPARE_REQUESTS,
        max_queued_requests=options.max_requests + _SPARE_REQUESTS,
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config=_QUIET,
    )
    ours = ray_internals.running_serve_client() is None
    try:
        try:
            address = {"host": options.host, "port": options.port}
            serve.start("HeadOnly", address, logging_config=_QUIET, controller_options=_CONTROLLER)
            bound = deployment.bind(target, options, "cuda" if gpu else "cpu")
            serve.run(bound, name=_app_name(target), route_prefix=target.route)
        except (RuntimeError, TimeoutError, ray.exceptions.RayError) as error:
            raise RunError(f"{target.name} could not be served: {str(error).strip()}") from None
        yield f"http://{_address(options.host, options.port)}{target.route}"
    finally:
        applications = serve.status().applications.keys()
        if ours and applications <= {_app_name(target)}:
            serve.shutdown()
        elif _app_name(target) in applications:
            serve.delete(_app_name(target))


def watch(target: ServedModel) -> None:
    """Waits for as long as the application stands. Serve itself replaces a replica that dies."""
    while _app_name(target) in serve.status().applications:
        time.sleep(2)
    raise RunError(f"The application {_app_name(target)} was removed from Ray Serve.")


def _takes_gpu(device: str) -> bool:
    total, free = ray.cluster_resources().get("GPU", 0), ray.available_resources().get("GPU", 0)
    wanted = device == "gpu" or (device == "auto" and total > 0)
    if wanted and free < 1:
        raise JobError(
            f"Wanted 1 GPU, but Ray has {total:g}, of which {free:g} are available. Free one, or pass --device cpu."
        )
    return wanted


def _check_address(target: ServedModel, options: ServeOptions) -> None:
    """A running Serve ignores the address that it is given, and may listen more widely than the user wants."""
    running = ray_internals.running_serve_client()
    if running is None:
        probe = ray.remote(num_cpus=0, resources=ray_internals.HEAD_NODE)(check_port).remote(
            options.host, options.port
        )
        try:
            ray.get(probe, timeout=120)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise RunError(f"The head node, where the server listens, ran no task: {error}") from None
        return
    host, port = running.http_config.host, running.http_config.port
    if (host, port) != (options.host, options.port):
        raise JobError(
            f"Ray Serve runs on this cluster already, at {_address(host, port)}, and has only one address. Pass "
            f"--host {host} --port {port} to share it, or end it with `serve shutdown`."
        )
    for name, application in running.get_serve_details()["applications"].items():
        if name == _app_name(target) or application["route_prefix"] == target.route:
            raise JobError(
                f"{target.route} at {_address(host, port)} is in use by the Serve application {name}. Stop that "
                "first; `serve shutdown` ends all of them."
            )


def _role(target: ServedModel) -> str:
    return "policy" if target.label is None else "reward"


def _app_name(target: ServedModel) -> str:
    return f"rlhf-ray-{_role(target)}"


def _address(host: str | None, port: int) -> str:
    return f"[{host}]:{port}" if host and ":" in host else f"{host}:{port}"
