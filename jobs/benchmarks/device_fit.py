"""A GPU's constants, from kernels and collectives that were measured alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from planner.estimator.layer_time import attention_seconds, decode_attention_seconds, product_seconds
from planner.estimator.machine import EngineTraits, Machine
from planner.estimator.overheads import NO_OVERHEADS
from planner.geometry.layout import Layout
from planner.geometry.rank_sizes import rank_sizes
from planner.hardware.profiles import Hardware
from planner.shapes.model import ModelShape
from rlhf_ray.profile.least_squares import Values, fit_values

from .sources import Row

BARE = EngineTraits(native_attention=True, overheads=NO_OVERHEADS)
SMALL_KERNELS = (
    6  # of a fused layer, beside its products and attention; each costs what an empty product does
)
LARGE_WEIGHT = 2**24  # elements: 4,096 by 4,096
FEW_TOKENS, MANY_TOKENS = 8, 4096
# In the order of fitting: each kind of row, and round guesses of the constants that it decides.
GUESSES = {
    "product": {"matmul_efficiency": 0.75, "bandwidth_efficiency": 0.85, "product_seconds": 5e-6},
    "decode": {"cache_read_speed": 1.0, "attention_seconds": 1e-5},
    "prefill": {"attention_efficiency": 0.5},
    "all_reduce": {"link_gb_per_s": 200.0, "link_seconds": 1e-5},
}
GROUPS: dict[str, Callable[[Row], str]] = {
    "product": lambda row: (
        "products, " + ("1,024 tokens or more" if int(row["m"]) >= 1024 else "fewer tokens")
    ),
    "decode": lambda row: f"decoding attention, heads {int(row['heads']) // int(row['kv_heads'])}:1",
    "prefill": lambda row: "prefill attention",
    "all_reduce": lambda row: "all-reduce in a node",
}


def kind_of(row: Row) -> str | None:
    """None for a row that decides no constant."""
    if "op" in row:
        return "all_reduce" if (row["op"], row["n_nodes"]) == ("all_reduce", "1") else None
    return row.get("phase", "product")


def kernel_ratios(rows: Sequence[Row], hardware: Hardware) -> np.ndarray:
    """Predicted over measured time, by the planner's own functions."""
    machine = Machine(hardware, 8, 2, engine=BARE)
    return np.array([_seconds(row, machine) * 1e6 / float(row["time_us"]) for row in rows])


def fit_device(rows: Sequence[Row], hardware: Hardware) -> Values:
    """`hardware` gives the datasheet's peaks."""
    found: Values = {}

    def fit(own: list[Row], guesses: Values) -> Values:
        def log_errors(values: Values) -> np.ndarray:
            return np.log(kernel_ratios(own, with_constants(hardware, found | values)))

        return fit_values(log_errors, guesses, pull=0.0)

    for kind, guesses in GUESSES.items():
        own = [row for row in rows if kind_of(row) == kind]
        found |= fit(own, guesses)
        if kind == "product":  # each rate is then read from the large products that it alone binds
            large = [row for row in own if int(row["n"]) * int(row["k"]) >= LARGE_WEIGHT]
            large = [row for row in large if not FEW_TOKENS < int(row["m"]) < MANY_TOKENS]
            found |= fit(large, {name: found[name] for name in guesses if name.endswith("efficiency")})
    return found | {"kernel_seconds": SMALL_KERNELS * found["product_seconds"]}


def with_constants(hardware: Hardware, constants: Mapping[str, Any]) -> Hardware:
    return replace(hardware, **constants)


def _seconds(row: Row, machine: Machine) -> float:
    kind = kind_of(row)
    if kind == "product":
        return product_seconds(machine, int(row["m"]), int(row["k"]), int(row["n"]))
    if kind == "all_reduce":
        return 2 * machine.gather_seconds(float(row["bytes"]), (int(row["n_gpus"]), 1))
    heads, kv_heads, head_dim, length = (
        int(row[key]) for key in ("heads", "kv_heads", "head_dim", "context_len")
    )
    share = rank_sizes(ModelShape(1, heads * head_dim, heads, kv_heads, head_dim, 8, 8), Layout()).layers[0]
    tokens = int(row["batch_seqs"]) * length
    if kind == "decode":
        return decode_attention_seconds(machine, share, tokens)
    return attention_seconds(machine, share, tokens, tokens * length / 2)
