"""Each software's overheads, from its own runs alone, and the errors that are left when those runs are unknown."""

from collections.abc import Mapping, Sequence
from statistics import median

import numpy as np

from planner.hardware.profiles import Hardware
from rlhf_ray.profile.least_squares import Values, fit_values

from .runs import measured_seconds, predict, table
from .sources import Fitted, Row, software_name, software_of

Devices = Mapping[tuple[str, str], Hardware]  # by a row's `gpu` and `gpu_mem_gb`

DECODING = ("kernels", "scheduling", "sampling", "grouped_queries", "latency")
# The overheads that each software's runs vary enough to tell apart. The others add nothing.
SHOWN = {
    "ultrascale": ("products", "attention", "elementwise", "launch", "contention"),
    "llm_foundry": ("products", "a100_products", "attention", "elementwise", "contention"),
    "megatron_2205": ("a100_products",),
    "llm_inference_bench/vLLM": DECODING,
    "llm_inference_bench/TensorRT-LLM": DECODING,
    "trtllm_docs/TensorRT-LLM": ("a100_products", "sampling", "grouped_queries"),
    "real_v1": ("a100_products", "decode_launch"),
}
PULL = 0.03  # towards 1, for each row


def device_key(row: Row) -> tuple[str, str]:
    return row["gpu"], row["gpu_mem_gb"]


def run_seconds(
    rows: Sequence[Row], devices: Devices, fitted: Fitted, step_seconds: float = 0.0
) -> np.ndarray:
    """Two rows: the predicted seconds, and the measured ones."""
    pairs = []
    for row in rows:
        guess = predict(row, devices[device_key(row)], software_of(row, fitted, step_seconds))
        assert guess
        pairs.append((guess.seconds, measured_seconds(row)))
    return np.array(pairs).T


def fit_software(rows: Sequence[Row], devices: Devices) -> Values:
    """The rows are of one software."""
    name = software_name(rows[0])

    def log_errors(values: Values) -> np.ndarray:
        return np.log(np.divide(*run_seconds(rows, devices, {name: values})))

    return fit_values(log_errors, dict.fromkeys(SHOWN[name], 1.0), PULL * len(rows) ** 0.5)


def fit_step_seconds(rows: Sequence[Row], devices: Devices, fitted: Fitted) -> float:
    """The median of what GRPO steps take beyond their calls."""
    predicted, measured = run_seconds([row for row in rows if table(row) == "grpo"], devices, fitted)
    return max(0.0, median(measured - predicted))


def without(source: str, fitted: Fitted) -> Fitted:
    return {name: values for name, values in fitted.items() if name.partition("/")[0] != source}


def errors_after_one_run(ratios: np.ndarray) -> np.ndarray:
    """For each run in turn: the median error on the others, once all predictions are scaled to match it."""
    return np.array(
        [np.median(np.abs(np.delete(ratios, known) / ratio - 1)) for known, ratio in enumerate(ratios)]
    )
