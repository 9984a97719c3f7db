"""Run folders that are made up for the report's tests."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from planner.geometry.layout import Placement
from planner.hardware.cluster import Cluster
from planner.plan import Plan, TimelineSpan

MARKUP = '</script></mark><!--<script>window.ran = 1</script><img src="x" onerror="window.ran = 1">'
SYSTEM = "<|system|>\nYou may call these tools: " + "multiply(a, b) " * 20 + "\n<|user|>\n"
STEPS = 40


def write_metrics(run, lines):
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_step(run, step, samples, kind="samples"):
    """In row groups of 7, so that a prompt's group may lie in two."""
    (run / kind).mkdir(exist_ok=True)
    table = pa.Table.from_pylist([{"step": step, **sample} for sample in samples])
    pq.write_table(table, run / kind / f"step-{step:06}.parquet", row_group_size=7)


def embedded(page):
    """The data of a written page."""
    text = page.read_text(encoding="utf-8").partition('<script id="data" type="application/json">')[2]
    return json.loads(text.partition("</script>")[0])


def event(name, step, device, start, seconds):
    where = {"pid": int(device is None), "tid": device or 0}
    return {"ph": "X", "name": name, **where, "ts": start * 1e6, "dur": seconds * 1e6, "args": {"step": step}}


def write_timed_run(run):
    """Four steps, of which the first ran under an earlier plan."""
    (run / "run.json").write_text("{}")
    (run / "job.yaml").write_text("algorithm: {name: grpo}\nmodels: {actor: {path: <b>m}}\nsteps: 10\n")
    names = ("step", "step_seconds", "predicted_step_seconds", "reward")
    steps = [(1, 90, 7, 0.25), (2, 3, 2, None), (3, 4, 2, 0.5), (4, 8, 2, 0.75)]
    lines = [dict(zip(names, values, strict=True), lr=0.1) for values in steps]
    write_metrics(run, [{"step": 0, "eval_reward": 0.125}, *lines])
    timeline = (TimelineSpan("actor_gen", (0, 1), 0.0, 2.0),)
    calls = {"actor_gen": Placement(range(1))}
    plan = Plan(calls, Cluster(1, 2), 2.0, call_seconds={"actor_gen": 2.0}, timeline=timeline)
    plan.save(run / "plan.json")
    events = [
        event("actor_gen", line["step"], device, 100 * line["step"], line["step_seconds"] - device)
        for line in lines
        for device in (0, 1)
    ]
    (run / "trace.json").write_text(json.dumps({"traceEvents": [{"ph": "M", "pid": 0}, *events]}))
    for step in range(1, 5):
        write_step(run, step, samples_of(step))
    return run


def rows_of(step):
    """An epoch is three steps of five prompts."""
    return range(5 * (step % 3), 5 * (step % 3) + 5)


def samples_of(step):
    """Four to a prompt. The very first has no reward, and the last ends with a word that no other has."""
    samples = []
    for row in rows_of(step):
        for number in range(4):
            samples.append(
                {
                    "row": row,
                    "prompt": f"{SYSTEM}What is {row} times {row}?",
                    "response": f"said-{step}-{row}-{number} " + "and so on " * 20,
                    "response_ids": [1] * (10 * row + number),
                    "reward": float(100 * step + 10 * number + row % 5),
                    "advantage": number - 1.5,
                    "truncated": number == 3,
                    "cut_by": "max_new_tokens" if number == 3 else None,
                    "own_column": row * number,
                }
            )
    samples[0]["reward"] = float("nan")
    samples[-1]["response"] += "Needle"
    return samples


def jpeg(width):
    file = io.BytesIO()
    Image.new("RGB", (width, 8), "red").save(file, "JPEG")
    return file.getvalue()


def episodes():
    """Two sets have a row 0. Every text that a user or a model writes is markup."""
    messages = [
        {"role": "user", "content": "go"},
        {"role": "assistant", "content": MARKUP, "tool_calls": [{"function": {"name": "zoom"}}]},
        {"role": "tool", "content": "closer " + MARKUP},
        {"role": "assistant", "content": "forced", "weight": 0},
        {"role": "assistant", "content": "a sun"},
    ]
    common = {"row": 0, "prompt": MARKUP, "response": MARKUP, "messages": json.dumps(messages), MARKUP: 1}
    common["tool_error_texts"] = ["no such tool", MARKUP]
    return [
        {"set": "seeing", "reward": 1.0, "images": [jpeg(10), jpeg(20)], **common},
        {"set": "seeing", "reward": 0.0, "images": [jpeg(10), jpeg(30)], **common},
        {"set": MARKUP, "reward": 0.5, "images": [], **common},
    ]


def metrics_of(step):
    return {
        "step": step,
        "reward": step % 2 + step / 100,
        "entropy": 2.0 if step < 20 else 0.01,
        "turns": 1 + step / 10,
        "grad_norm": 1 + step % 2,
        "kl": 0,
        MARKUP: step % 2,
    }


def write_explored_run(run):
    run.mkdir(exist_ok=True)
    write_metrics(run, [{"step": 0, "eval_reward": 0.5}, *map(metrics_of, range(1, STEPS + 1))])
    (run / "events.jsonl").write_text('{"step": 10, "event": "restart"}\n')
    for step in range(1, STEPS + 1):
        write_step(run, step, samples_of(step))
    write_step(run, 0, episodes(), "eval")
    return run
