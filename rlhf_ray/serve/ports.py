"""Whether an address is free to listen on."""

import errno
import socket

from ..errors import JobError


def check_port(host: str, port: int) -> None:
    """Serve binds with SO_REUSEPORT, so a second server would split the requests with the first, and not fail."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # closed connections do not count
            probe.bind((host, port))
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise JobError(f"Port {port} on {host} is in use. Choose another with --port.") from None
        reason = getattr(error, "strerror", error)
        raise JobError(f"Cannot listen on {host}, port {port}: {reason}. Change --host or --port.") from None
