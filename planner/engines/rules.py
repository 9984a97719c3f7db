"""Which layouts each generation engine can run. Infer and train calls are on the built-in one."""

from typing import Protocol

from ..dataflow.graph import Call, EngineName
from ..geometry import shards
from ..geometry.layout import Layout
from ..shapes.model import ModelShape
from . import vllm


class EngineRules(Protocol):
    always_offloads: bool  # it leaves its devices whenever another call needs them

    def layout_problem(self, call: Call, shape: ModelShape, layout: Layout) -> str | None:
        """Why it cannot run a call of that model so. None if it can."""

    def nearest_layout(self, call: Call, shape: ModelShape, layout: Layout, node: int) -> Layout:
        """The layout most like `layout` that the search may give it, with `node` devices in a node."""


class BuiltinRules:
    always_offloads = False

    def layout_problem(self, call: Call, shape: ModelShape, layout: Layout) -> str | None:
        return shards.layout_problem(shape, layout)

    def nearest_layout(self, call: Call, shape: ModelShape, layout: Layout, node: int) -> Layout:
        return layout


class VllmRules:
    always_offloads = True

    def layout_problem(self, call: Call, shape: ModelShape, layout: Layout) -> str | None:
        return shards.layout_problem(shape, layout) or vllm.layout_problem(
            shape, layout, vllm.CallNeeds.of(call)
        )

    def nearest_layout(self, call: Call, shape: ModelShape, layout: Layout, node: int) -> Layout:
        return vllm.nearest_layout(shape, layout, vllm.CallNeeds.of(call), node)


ENGINE_RULES: dict[EngineName, EngineRules] = {"builtin": BuiltinRules(), "vllm": VllmRules()}
