"""A run's figures as Ray metrics, which Prometheus reads as `ray_rlhf_<name>`. jobs/grafana.json draws them."""

import math
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import ray
from ray.util.metrics import Gauge

from planner.geometry.layout import Placement
from planner.plan import Plan

from ..driver import probes
from ..driver.events import TaskEvent, task_seconds
from ..driver.pool import WorkerPool

MEMORY_SECONDS = 10.0  # between two questions to the workers
REPEAT_SECONDS = 5.0  # Ray forgets a gauge that has not been set for 20 s, and steps take longer

# By name: what it is, and its label beside `run`.
GAUGES = {
    "step": ("The last step that ended", None),
    "step_seconds": ("Wall time of the last step", None),
    "predicted_step_seconds": ("Step time that the plan predicts", None),
    "tokens_per_second": ("Prompt and response tokens of the last step, over its wall time", None),
    "reward": ("Mean reward", None),
    "eval_reward": ("Mean reward on held-out data", None),
    "kl": ("KL divergence from the reference model", None),
    "loss": ("Loss of the actor, or of the only trained model", None),
    "grad_norm": ("Gradient norm before clipping", None),
    "reallocated_bytes": ("Bytes of weights that left their device in the last step", None),
    "restarts": ("Restarts after a lost worker, node or controller", None),
    "call_seconds": ("Time of a call, reallocation or map in the last step", "call"),
    "predicted_call_seconds": ("Time of a call that the plan predicts", "call"),
    "peak_memory_bytes": ("Most memory that a device's worker has held", "device"),
    "predicted_peak_memory_bytes": ("Peak memory that the plan predicts", "device"),
}


class RayGauges:
    def __init__(self, run: str, pool: WorkerPool, restarts: int) -> None:
        self._pool, self._restarts = pool, restarts
        self._gauges = {
            name: Gauge(f"rlhf_{name}", text, ("run", label) if label else ("run",)).set_default_tags(
                {"run": run}
            )
            for name, (text, label) in GAUGES.items()
        }
        self._questions: dict[ray.ObjectRef, int] = {}
        self._asked = -math.inf
        self._values: dict[tuple[str, str], float] = {}  # the newest, by name and label
        self._placements: Mapping[str, Placement] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._repeater = threading.Thread(target=self._repeat, daemon=True)
        self._repeater.start()

    def close(self) -> None:
        self._closed.set()
        self._repeater.join(REPEAT_SECONDS)

    def publish(self, metrics: Mapping[str, float], events: Sequence[TaskEvent], plan: Plan) -> None:
        """Never waits: a worker answers about its memory between two tasks, and a later step passes that on."""
        if plan.calls != self._placements:  # those have other devices and reallocations
            self._placements = plan.calls
            self._questions = {}
            with self._lock:
                self._values = {at: value for at, value in self._values.items() if not GAUGES[at[0]][1]}
        speed = metrics.get("tokens", math.nan) / metrics["step_seconds"]
        for name, value in {**metrics, "tokens_per_second": speed, "restarts": self._restarts}.items():
            if name in GAUGES and not GAUGES[name][1]:
                self._set(name, {"": value})
        self._set("call_seconds", task_seconds(events))
        self._set("predicted_call_seconds", plan.call_seconds)
        self._set("predicted_peak_memory_bytes", {d: plan.peak_memory_gib[d] * 2**30 for d in plan.devices})
        if self._questions:
            for answer in ray.wait(list(self._questions), num_returns=len(self._questions), timeout=0)[0]:
                device = self._questions.pop(answer)
                with suppress(ray.exceptions.RayError):  # the run itself will tell of a death
                    self._set("peak_memory_bytes", {device: ray.get(answer)})
        elif time.monotonic() > self._asked + MEMORY_SECONDS:
            self._asked = time.monotonic()
            self._questions = {probes.peak_memory(self._pool, device): device for device in plan.devices}

    def _set(self, name: str, values: Mapping) -> None:
        with self._lock:
            for key, value in values.items():
                if math.isfinite(value):
                    self._values[name, str(key)] = float(value)
                    self._send(name, str(key))
                else:  # or a run that has diverged would show its last good value
                    self._values.pop((name, str(key)), None)

    def _repeat(self) -> None:
        while not self._closed.wait(REPEAT_SECONDS):
            with self._lock:
                for name, key in self._values:
                    self._send(name, key)

    def _send(self, name: str, key: str) -> None:
        label = GAUGES[name][1]
        self._gauges[name].set(self._values[name, key], {label: key} if label else None)
