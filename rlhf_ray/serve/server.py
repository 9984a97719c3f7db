"""Serves a model until a signal comes. Wrong input is found before Ray starts."""

import ipaddress
import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..errors import JobError
from .options import ServeOptions

log = logging.getLogger(__name__)


def serve_until_stopped(model: str, options: ServeOptions) -> None:
    if options.key_digest is None and not options.no_api_key and not _is_loopback(options.host):
        raise JobError(
            f"--host is {options.host!r}, so whoever can reach this machine could use the model. Set RLHF_RAY_API_KEY, "
            "or pass --no-api-key if that is meant."
        )
    _on_signals(_interrupt)
    try:
        _serve(model, options)
    except KeyboardInterrupt:
        log.info("Stopped.")


def _serve(model: str, options: ServeOptions) -> None:
    from ..cluster import connection
    from .ports import check_port
    from .target import find_target

    if not connection.is_external():
        check_port(options.host, options.port)
    target = find_target(model, options)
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
