"""Sizes, counts and a placement's options, as the plan's description writes them."""

from ..geometry.layout import Placement


def format_gib(gib: float) -> str:
    if gib >= 1:
        return f"{gib:,.1f} GiB"
    return f"{gib * 1024:.1f} MiB"


def format_count(count: int, noun: str) -> str:
    """Such as "1 row" or "2,048 rows"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def format_options(placement: Placement) -> str:
    words = {
        f"{_format_tokens(placement.micro_batch_tokens)} tokens/pass": True,
        f"KV cache {_format_tokens(placement.kv_cache_tokens or 0)}": placement.kv_cache_tokens,
        f"zero {placement.zero}": placement.zero,
        "deferred reduction": placement.defer_reduction,
        "recompute": placement.recompute,
        "seq. parallel": placement.sequence_parallel,
        "offload": placement.offload,
        "dealt in advance": not placement.queue and placement.layout.dp > 1,
    }
    return ", ".join(word for word, shown in words.items() if shown)


def _format_tokens(tokens: int) -> str:
    """In units of 1,024, where that loses little."""
    if tokens % 1024 == 0 or tokens > 1e5:
        return f"{tokens / 1024:.0f}k"
    return str(tokens)
