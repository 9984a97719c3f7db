"""A job's tools, environment and agent, inside the process of one episode.

Invariants:

- It does one thing at a time, and all async code runs on one event loop.
- The global random generators are seeded from the episode's identity, so code that draws does the same under any plan.
"""

import asyncio
import inspect
import random
import sys
from collections.abc import Awaitable
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..data.templates.image_parts import as_parts, openai_part
from ..errors import JobError
from ..forking.inherited_pools import renew_pools_in_forks
from ..forking.ray_joining import RayMode, WantsRay, has_joined, ray_mode
from ..images.files import ImageFile, map_images
from ..util import outages
from ..util.user_code import load_object
from .environment_classes import check_call
from .environment_loading import load_environments
from .results import (
    AgentAccess,
    AgentResult,
    EnvironmentKind,
    EnvironmentStep,
    EpisodeInterface,
    ToolResult,
    UserCodeSpec,
    as_reward,
)
from .row_choices import summed_up
from .shared_calls import SharedCalls
from .tool_loading import load_tools
from .tools import Tool


class UserCode:
    """The `LoadedCode` of episodes. It is made once, before the processes are forked."""

    def __init__(self, spec: UserCodeSpec) -> None:
        self._tools = list(load_tools(list(spec.tools)))
        self._agent = load_object(spec.agent, by_value=False) if isinstance(spec.agent, str) else spec.agent
        self._environments = load_environments(spec)
        self._environment: Any = None
        # The async calls that have not run yet, with their arguments.
        self._begun_calls: list[tuple[Awaitable[ToolResult], dict[str, Any]]] = []
        _preload_openai()
        renew_pools_in_forks()
        # Hundreds of episodes could not each import the code. So it is to start its threads on first use.
        self.can_fork = not has_joined()
        if not self.can_fork and (spec.environment or spec.agent):
            raise JobError(
                "its code uses Ray as it is imported, and so cannot be forked for each episode. Make actors and "
                "call Ray in a function or a constructor."
            )
        # In the process for an episode's own tools, a call that wants Ray is handed back.
        self._ray_mode: RayMode = "joining"

    def describe_interface(self) -> EpisodeInterface:
        """Raises JobError if the code cannot be called as an episode would call it."""
        if self._agent is not None:
            how = "as solve(row, base_url, api_key, model)"
            check_call(self._agent, "agent", how, args=({}, "", "", ""), kwargs={})
        schemas = [tool.schema() for tool in self._tools]
        owners: dict[str, str | int] = {schema["function"]["name"]: "process" for schema in schemas}
        has_verl_tools = any(tool.is_for_verl for tool in self._tools)
        choices = {}
        for name, source in self._environments.sources.items():
            own = source.describe(self._resolve)
            choices[name] = own._replace(
                schemas=schemas + own.schemas, owners=owners | own.owners, has_verl_tools=has_verl_tools
            )
        if self._environments.column:
            return summed_up(choices, self._environments.column)
        return choices.get("") or EpisodeInterface(
            schemas, owners, None, self._agent is not None, has_verl_tools
        )

    def environment_rows(self, held_out: bool, max_rows: int | None) -> list[dict[str, Any]] | None:
        source = self._environments.sources.get("")
        return source.rows(held_out, max_rows) if source else None

    def call_tool(
        self, number: int, arguments: dict[str, Any], row: dict[str, Any], seed: int
    ) -> ToolResult | None:
        """The result of the tool with this number. None if it is async: then `finish_calls` gives its result."""
        _seed_generators(seed)
        self._ray_mode = "diverted"
        return self._begin_call(self._tools[number], arguments, map_images(row, ImageFile.open))

    def call_method(self, name: str, arguments: dict[str, Any]) -> ToolResult | None:
        """As `call_tool`, for a tool of the environment."""
        return self._begin_call(self._environment.tool(name), arguments, row={})

    def finish_calls(self) -> list[ToolResult]:
        """Runs the async calls that have been begun, side by side."""
        begun = self._begun_calls
        self._begun_calls = []

        async def finish_call(call: Awaitable[ToolResult], arguments: dict[str, Any]) -> ToolResult:
            try:
                return await call
            except WantsRay:
                return ToolResult("", wants_ray=True)
            except Exception as error:
                return ToolResult.of_error(error, arguments)

        async def finish_all() -> list[ToolResult]:
            return await asyncio.gather(*(finish_call(*each) for each in begun))

        with ray_mode(self._ray_mode):
            return self._resolve(finish_all())

    def listen_for_calls(self, path: str) -> None:
        """Makes this the process of `SharedTools`."""
        self._shared_server = self._resolve(SharedCalls(self._tools).listen(path))

    def answer_calls(self) -> None:
        self._resolve(self._shared_server.serve_forever())

    def reset_environment(
        self,
        kind: EnvironmentKind,
        row: dict[str, Any],
        messages: list,
        prompt_text: str,
        label: Any,
        seed: int,
    ) -> EnvironmentStep:
        _seed_generators(seed)
        source, own_row = self._environments.choose(map_images(row, ImageFile.open))
        self._environment = source.open(own_row, kind, self._resolve)
        return self._environment.reset(messages, prompt_text, label, seed)

    def step_environment(self, text: str) -> EnvironmentStep:
        return self._environment.step(text)

    def has_openenv(self) -> bool:
        return outages.has_openenv()

    def collect_result(self, copied: bool) -> tuple[float | None, bytes]:
        return self._environment.collect_result(copied)

    def close_environment(self) -> None:
        if self._environment:
            self._environment.close()

    def run_agent(self, row: dict[str, Any], access: AgentAccess, seed: int) -> AgentResult:
        _seed_generators(seed)
        row = map_images(row, ImageFile.data_url)
        return AgentResult(as_reward(self._resolve(self._agent(row, *access))))

    def run_own_loop(
        self, row: dict[str, Any], messages: list, number: int, access: AgentAccess, seed: int
    ) -> AgentResult:
        """Has the environment play the row with this number."""
        _seed_generators(seed)
        source, own_row = self._environments.choose(map_images(row, ImageFile.data_url))
        playing = self._loop.create_task(
            source.play(own_row, as_parts(messages, openai_part), number, access)
        )
        try:
            return self._resolve(playing)
        finally:
            # If it was interrupted, it may yet have a sandbox to give back.
            if playing.cancel():
                self._resolve(asyncio.wait([playing]))

    def score_group(self, row: dict[str, Any], states: list[str], seed: int) -> list[AgentResult]:
        _seed_generators(seed)
        source, _ = self._environments.choose(row)
        return self._resolve(source.score_group(states))

    def _begin_call(self, tool: Tool, arguments: dict[str, Any], row: dict[str, Any]) -> ToolResult | None:
        try:
            with ray_mode(self._ray_mode):
                result = tool.call(arguments, row)
        except WantsRay:
            return ToolResult("", wants_ray=True)
        except Exception as error:
            return ToolResult.of_error(error, arguments)
        if isinstance(result, ToolResult):
            return result
        self._begun_calls.append((result, arguments))
        return None

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for all calls, since async clients bind themselves to it."""
        return asyncio.new_event_loop()

    def _resolve(self, returned: Any) -> Any:
        """The result of what may be a coroutine."""
        if inspect.isawaitable(returned):
            return self._loop.run_until_complete(returned)
        return returned


def _preload_openai() -> None:
    """Its client imports most of its code on first use, which each episode would do again. This connects nowhere."""
    if "openai" in sys.modules:
        with suppress(Exception), sys.modules["openai"].OpenAI(api_key="unused") as client:
            _ = client.responses, client.chat.completions


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    numpy = sys.modules.get("numpy")
    if numpy is not None:
        numpy.random.seed(seed % 2**32)
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.random.default_generator.manual_seed(seed % 2**64)
