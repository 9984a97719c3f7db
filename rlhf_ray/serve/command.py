"""`rlhf-ray serve`. Importing this loads neither Ray nor torch."""

import hashlib
import ipaddress
import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option

from ..errors import JobError
from .options import MAX_BATCH, MAX_CONTEXT, Options

log = logging.getLogger(__name__)

Device = StrEnum("Device", ["auto", "cpu", "gpu"])
Dtype = StrEnum("Dtype", ["auto", "float32", "bfloat16"])


def serve(
    model: Annotated[str, Argument(metavar="MODEL_OR_RUN", help="A run, a model folder or a Hub name.")],
    port: Annotated[int, Option(min=1, max=65535, metavar="N", help="The port.")] = Options.port,
    host: Annotated[str, Option(help="The address to listen on.")] = Options.host,
    api_key: Annotated[
        str | None, Option(envvar="RLHF_RAY_API_KEY", help="A key that clients must send.")
    ] = None,
    name: Annotated[str | None, Option(help="The model's name in the API. Default: MODEL_OR_RUN.")] = None,
    label: Annotated[str | None, Option(help="The class by which a reward model scores.")] = None,
    device: Annotated[Device, Option(help="auto takes a GPU if the cluster has any.")] = Device.auto,
    dtype: Annotated[Dtype, Option(help="auto is bfloat16 on a GPU, and float32 on a CPU.")] = Dtype.auto,
    max_batch: Annotated[
        int | None,
        Option(min=1, metavar="N", help=f"Sequences decoded at once. Default: what fits, up to {MAX_BATCH}."),
    ] = None,
    max_context: Annotated[
        int | None,
        Option(min=2, metavar="N", help=f"Tokens of prompt and answer. Default: up to {MAX_CONTEXT}."),
    ] = None,
    max_requests: Annotated[
        int, Option(min=1, metavar="N", help="Requests running or waiting. More get HTTP 429.")
    ] = Options.max_requests,
    max_request_mib: Annotated[
        float, Option(min=0.001, metavar="MIB", help="The size of a request. Larger ones get HTTP 413.")
    ] = Options.max_request_mib,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run code that comes with the model.")
    ] = False,
) -> None:
    """Serve a policy (OpenAI's API) or a reward model (/get_reward) on Ray Serve."""
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.strip()):
        raise JobError("The API key must be printable ASCII and not empty, since it travels in a header.")
    options = Options(
        host=host,
        port=port,
        key_digest=hashlib.sha256(api_key.strip().encode()).digest() if api_key else None,
        name=name,
        label=label,
        device=device.value,
        dtype=dtype.value,
        max_batch=max_batch,
        max_context=max_context,
        max_requests=max_requests,
        max_request_mib=max_request_mib,
        trust_remote_code=trust_remote_code,
    )
    _on_signals(_interrupt)
    try:
        _serve(model, options)
    except KeyboardInterrupt:
        log.info("Stopped.")


def _serve(model: str, options: Options) -> None:
    from ..runtime import connection
    from .ports import check_port
    from .target import find_target

    if not connection.is_external():
        check_port(options.host, options.port)
    target = find_target(model, options)
    if options.key_digest is None and not _is_loopback(options.host):
        log.warning("Whoever can reach %s can use this model. Set RLHF_RAY_API_KEY.", options.host)
    from . import hosting

    log.info("Starting Ray Serve, and loading %s.", target.spec.path)
    with connection.connected():
        _on_signals(_interrupt)  # Ray has put in its own handler
        with hosting.deployed(target, options) as url:
            log.info("Serving %s at %s", target.name, url)
            hosting.watch(target)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _interrupt(*_: Any) -> None:
    _on_signals(signal.SIG_IGN)  # a second signal would cut the shutdown short, and leave processes behind
    raise KeyboardInterrupt


def _on_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)
