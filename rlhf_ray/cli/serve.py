"""`rlhf-ray serve`. Importing this loads neither Ray nor torch."""

import hashlib
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from ..errors import JobError
from ..serve.options import MAX_BATCH, MAX_CONTEXT, ServeOptions

DeviceChoice = StrEnum("DeviceChoice", ["auto", "cpu", "gpu"])
DtypeChoice = StrEnum("DtypeChoice", ["auto", "float32", "bfloat16"])


def serve(
    model: Annotated[str, Argument(metavar="MODEL_OR_RUN", help="A run, a model folder or a Hub name.")],
    port: Annotated[int, Option(min=1, max=65535, metavar="N", help="The port.")] = ServeOptions.port,
    host: Annotated[str, Option(help="The address to listen on.")] = ServeOptions.host,
    api_key: Annotated[
        str | None, Option(envvar="RLHF_RAY_API_KEY", help="A key that clients must send.")
    ] = None,
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Listen beyond this machine although no key is set.")
    ] = False,
    name: Annotated[str | None, Option(help="The model's name in the API. Default: MODEL_OR_RUN.")] = None,
    label: Annotated[str | None, Option(help="The class by which a reward model scores.")] = None,
    device: Annotated[
        DeviceChoice, Option(help="auto takes a GPU if the cluster has any.")
    ] = DeviceChoice.auto,
    dtype: Annotated[
        DtypeChoice, Option(help="auto is bfloat16 on a GPU, and float32 on a CPU.")
    ] = DtypeChoice.auto,
    max_batch: Annotated[
        int | None,
        Option(min=1, metavar="N", help=f"Sequences decoded at once. Default: {MAX_BATCH}."),
    ] = None,
    max_context: Annotated[
        int | None,
        Option(min=2, metavar="N", help=f"Tokens of prompt and answer. Default: up to {MAX_CONTEXT}."),
    ] = None,
    max_requests: Annotated[
        int, Option(min=1, metavar="N", help="Requests running or waiting. More get HTTP 429.")
    ] = ServeOptions.max_requests,
    max_request_mib: Annotated[
        float, Option(min=0.001, metavar="MIB", help="The size of a request. Larger ones get HTTP 413.")
    ] = ServeOptions.max_request_mib,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run code that comes with the model.")
    ] = False,
) -> None:
    """Serve a policy (OpenAI's API) or a reward model (/get_reward) on Ray Serve."""
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.strip()):
        raise JobError("The API key must be printable ASCII and not empty, since it travels in a header.")
    options = ServeOptions(
        host=host,
        port=port,
        key_digest=hashlib.sha256(api_key.strip().encode()).digest() if api_key else None,
        no_api_key=no_api_key,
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
    from ..serve.server import serve_until_stopped

    serve_until_stopped(model, options)
