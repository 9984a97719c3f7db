"""The rollout buffer's part of a checkpoint.

In the manifest, `buffer.steps` starts with the step that has ended, and has one more entry for each step that was
drawn ahead. `buffer.held` has the groups that the last of them left. What follows from their samples is computed
again, but for what `score_files.py` keeps.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from planner.dataflow.graph import SELECT

from ..buffer.groups import Group
from ..buffer.metrics import MetricTotals
from ..buffer.rollout_buffer import ClosedBatch
from ..errors import JobError
from ..experiment.setup import ExperimentSetup
from ..graph.columns import Columns, from_tables, to_table
from ..graph.nodes import BATCH, GenerateNode, SampleId
from ..graph.trajectory import Trajectory, read_trajectories, trajectory_columns
from ..images.tokens import pack_images
from ..worker.object_store import load_columns, store_columns
from ..worker.state_files import seal_file
from .episode_replay import EpisodeReplayer
from .helpers import HelperPool
from .manifest import read_stream
from .migrations import PARTIAL_CALL
from .record import StepRecord
from .score_files import read_scores, write_scores

log = logging.getLogger(__name__)


class RestoredBuffer(NamedTuple):
    batches: list[ClosedBatch]  # as `RolloutBuffer.load_state_dict` takes them
    records: dict[int, StepRecord]  # of the steps that were drawn ahead
    done: dict[str, int]  # by call, the last step for which it need not run again


@dataclass(frozen=True)
class BufferFiles:
    setup: ExperimentSetup
    helpers: HelperPool
    replayer: EpisodeReplayer

    def save_buffer(
        self, batches: Sequence[ClosedBatch], records: Mapping[int, StepRecord], folder: Path
    ) -> dict[str, Any]:
        resolved = self.setup.resolved
        ended, *ahead = batches
        steps: list[dict[str, Any]] = [
            {"step": ended.step, "stream": asdict(ended.state), "groups": [], "files": {}}
        ]
        for batch in ahead:
            drawn = [node for node in resolved.samplers if batch.step - ended.step <= node.staleness]
            entry = self._save_groups(folder, f"ahead-{batch.step}", batch.groups.values(), drawn)
            # The calls that are not run again, or that are but without being counted.
            counted = {SELECT, *resolved.loop, *(node.name for node in drawn)}
            metrics = records[batch.step].metrics
            entry["metrics"] = {name: asdict(metrics[name]) for name in sorted(counted & metrics.keys())}
            states = records[batch.step].states
            entry["states"] = {name: states[name] for name in sorted(resolved.loop & states.keys())}
            steps.append({"step": batch.step, "stream": asdict(batch.state), **entry})
        in_loop = [node for node in resolved.samplers if node.name in resolved.loop]
        held = self._save_groups(folder, "held", batches[-1].held, in_loop)
        return {"sizes": self._partial_sizes(), "steps": steps, "held": held}

    def refuse_other_sizes(self, path: Path, stored: Mapping[str, Any]) -> None:
        if stored["sizes"] and stored["sizes"] != self._partial_sizes():
            raise JobError(
                f"The checkpoint {path} holds partial rollouts, which need the generation.partial_rollouts, "
                "batch_size, samples_per_prompt, max_staleness and weight_lag that it was made with."
            )

    def load_buffer(self, path: Path, stored: Mapping[str, Any]) -> RestoredBuffer:
        ended, *ahead = stored["steps"]
        restored = RestoredBuffer([ClosedBatch(ended["step"], {}, read_stream(ended["stream"]))], {}, {})
        for entry in ahead:
            step = entry["step"]
            groups, changed = self._load_groups(path, entry)
            if changed:
                log.warning(
                    "The environment does not repeat the episodes that were drawn ahead for step %d, so they are "
                    "drawn again.",
                    step,
                )
                return restored
            restored.batches.append(ClosedBatch(step, groups, read_stream(entry["stream"])))
            restored.records[step] = StepRecord(step, states=dict(entry.get("states", {})))
            for name, sums in entry["metrics"].items():
                restored.records[step].metrics[name] = MetricTotals(**sums)
            restored.done.update(dict.fromkeys([BATCH, *entry["files"]], step))
        held, _ = self._load_groups(path, stored["held"])
        restored.batches[-1] = replace(restored.batches[-1], held=list(held.values()))
        return restored

    def _partial_sizes(self) -> list[int] | None:
        """What held groups are made for."""
        node = self.setup.resolved.partial_sampler
        if node is None:
            return None
        return [
            self.setup.batch_size,
            node.carry,
            node.generation.samples_per_prompt,
            node.staleness,
        ]

    def _call_name(self, stored: str) -> str:
        partial = self.setup.resolved.partial_sampler
        return partial.name if partial and stored == PARTIAL_CALL else stored

    def _save_groups(
        self, folder: Path, prefix: str, groups: Collection[Group], samplers: Sequence[GenerateNode]
    ) -> dict[str, Any]:
        described = []
        columns: dict[str, Columns] = {}  # by call
        for group in groups:
            names = [node.name for node in samplers if node.name in group.trajectories]
            described.append(
                {
                    "row": group.row,
                    "began": group.began,
                    "weight_versions": {name: group.weight_versions[name] for name in names},
                    "judged": group.judged,
                    "compared": group.compared,
                }
            )
            for name in names:
                for number, fields in group.trajectories[name].items():
                    for key, entry in fields.items():
                        columns.setdefault(name, {}).setdefault(key, {})[group.row, number] = entry
        files = {}
        for name, own in columns.items():
            del own[f"{name}.summary"]
            wait_for_file = self.helpers.start_call_here(
                _write_samples, folder / f"{prefix}-{name}.arrow", own
            )
            files[name] = wait_for_file()
        scores = write_scores(folder / f"{prefix}-scores.json", self.setup.resolved, groups)
        return {"groups": described, "files": files, "scores": scores}

    def _load_groups(self, path: Path, entry: Mapping[str, Any]) -> tuple[dict[int, Group], bool]:
        """By rising row. Also says whether an episode has taken another course, and so is unfinished again."""
        described = sorted(entry["groups"], key=lambda each: each["row"])
        examples = self.setup.examples_at([each["row"] for each in described]) if described else []
        groups = {}
        for each, example in zip(described, examples, strict=True):
            versions = {self._call_name(name): version for name, version in each["weight_versions"].items()}
            groups[each["row"]] = Group(example=example, **each | {"weight_versions": versions})
        has_changed = False
        for stored_name, file in entry["files"].items():
            name = self._call_name(stored_name)
            node = self.setup.resolved.nodes[name]
            assert isinstance(node, GenerateNode)
            trajectories = _read_samples(path, name, file)
            for id in self.replayer.restore_copies(node, trajectories):
                # It is drawn anew from where it differs.
                trajectories[id] = replace(trajectories[id], finished=False)
                groups[id[0]].judged = None
                has_changed = True
            for key, column in store_columns(trajectory_columns(name, trajectories)).items():
                for (row, number), value in column.items():
                    groups[row].trajectories.setdefault(name, {}).setdefault(number, {})[key] = value
        if entry.get("scores"):
            read_scores(path / entry["scores"]["name"], self.setup.resolved, groups)
        return groups, has_changed


def _write_samples(file: Path, columns: Columns) -> dict[str, Any]:
    for key in columns:
        if key.endswith(".environment"):
            columns[key] = dict.fromkeys(columns[key], b"")
    table = to_table(load_columns(columns))
    with pa.ipc.new_file(str(file), table.schema) as writer:
        writer.write_table(table)
    return seal_file(file)


def _read_samples(path: Path, call: str, file: Mapping[str, Any]) -> dict[SampleId, Trajectory]:
    """A file of an earlier version numbers its rows from 0, and its entry has their places."""
    table = pa.ipc.open_file(pa.py_buffer((path / file["name"]).read_bytes())).read_all()
    trajectories = {}
    for (row, number), trajectory in read_trajectories(call, from_tables([table])).items():
        if trajectory.environment:
            trajectory = replace(trajectory, environment=b"")
        if trajectory.episode is not None and trajectory.images is None:  # up to version 0.5
            trajectory = replace(trajectory, images=pack_images(()))
        trajectories[file["rows"][row] if "rows" in file else row, number] = trajectory
    return trajectories
