"""How a model is served."""

from dataclasses import dataclass

MAX_BATCH = 64  # sequences decoded at once, unless the user asks for more
MAX_CONTEXT = 4096  # tokens, unless the user asks for more


@dataclass(frozen=True)
class ServeOptions:
    """The options of `rlhf-ray serve`, which docs/serving.md describes."""

    host: str = "127.0.0.1"
    port: int = 8000
    key_digest: bytes | None = None  # SHA-256, so that the API key itself never enters Ray's stores
    no_api_key: bool = False  # whether it may listen beyond loopback without one
    name: str | None = None
    label: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    max_batch: int | None = None
    max_context: int | None = None
    max_requests: int = 256
    max_request_mib: float = 8
    trust_remote_code: bool = False
