"""How many of a peer's own examples import, and then plan.

    python -m jobs.benchmarks.importing verl path/to/verl/examples
    python -m jobs.benchmarks.importing openrlhf path/to/OpenRLHF/examples/scripts
    python -m jobs.benchmarks.importing trl path/to/trl

To get a script's arguments, this runs it in an empty folder, with only a few text tools on its PATH, and with a
stand-in for Python that writes them down. So give it only scripts that you trust. TRL's examples are read from its
docs and from the docstrings of its example scripts.
"""

import argparse
import logging
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

from planner.errors import NoFitError, PlanError
from rlhf_ray.errors import JobError
from rlhf_ray.importing.command import import_job
from rlhf_ray.importing.quote import load_for_planning, make_quote

ENTRY_POINTS = {"verl": "verl.trainer.main_ppo", "openrlhf": "openrlhf.cli.train_ppo_ray"}
TEXT_TOOLS = "awk basename cat cut date dirname expr grep head readlink realpath sed seq sort tail tr wc"
LAUNCHERS = "python python3 ray uv"
STAND_IN = """#!/bin/bash
case "$*" in *" -m "*|"-m "*) printf '%s\\0' "$@" > "$ARGUMENTS";; *"-c "*) exit 1;; esac
"""
# Commands that the script lacks do nothing, and it goes on.
PRELUDE = "command_not_found_handle() { :; }; ulimit() { :; }; source() { :; }; kill() { :; }"
# What some scripts leave to their user.
VARIABLES = {
    "HDFS_ROOT": "/data",
    "DATA_ROOT": "/data",
    "KIMI_K2_6_MODEL_PATH": "moonshotai/Kimi-K2.6",
    "RAY_DATA_HOME": "/data",
    "INFER_BACKEND": "vllm",
    "LORA_ADAPTER_PATH": "/data/adapter",
    "SLURM_JOB_NUM_NODES": "1",
    "SLURM_GPUS_PER_NODE": "8",
}
SCRIPT_SECONDS = 10


class Example(NamedTuple):
    name: str
    words: list[str]
    files: dict[str, str]  # that it reads, by name


def read_scripts(peer: str, folder: Path) -> Iterator[Example]:
    """Those that reach the peer's command."""
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        for tool in TEXT_TOOLS.split():
            (scratch / tool).symlink_to(shutil.which(tool) or tool)
        for launcher in LAUNCHERS.split():
            (scratch / launcher).write_text(STAND_IN)
            (scratch / launcher).chmod(0o755)
        (scratch / "prelude").write_text(PRELUDE)
        written = scratch / "arguments"
        environment = {"PATH": temporary, "HOME": "/data", "BASH_ENV": f"{temporary}/prelude", **VARIABLES}
        for script in sorted(folder.rglob("*.sh")):
            if not re.search(rf"{re.escape(ENTRY_POINTS[peer])}\b", script.read_text()):
                continue
            written.write_text("")
            subprocess.run(
                ["/bin/bash", script.absolute()],
                cwd=scratch,
                env=environment | {"ARGUMENTS": str(written)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=SCRIPT_SECONDS,
            )
            # Most are meant to run in the root of their repository.
            words = written.read_text().replace(temporary, str(folder.absolute().parent)).split("\0")[:-1]
            name = str(script.relative_to(folder))
            if ENTRY_POINTS[peer] in words:
                yield Example(name, words[words.index(ENTRY_POINTS[peer]) + 1 :], {})
            else:
                print(f"{name}: it stops before its command")


def read_trl_examples(folder: Path) -> Iterator[Example]:
    manual = (folder / "docs/source/clis.md").read_text()
    for number, command in enumerate(re.finditer(r"^trl ((grpo|rloo) (.*\\\n)*.*)", manual, re.MULTILINE), 1):
        words = shlex.split(command[1].replace("\\\n", " "), comments=True)
        configs = re.findall(r"```yaml\n(.*?)```", manual[: command.start()], re.DOTALL)
        files = {words[-1]: configs[-1]} if "--config" in words else {}
        yield Example(f"clis.md {number}", words, files)
    for script in sorted((folder / "examples/scripts").glob("*.py")):
        trainer = re.search(r"\b(GRPO|RLOO)Trainer\(", script.read_text())
        commands = re.findall(rf"{script.name} \\\n((?:.*\\\n)*.*)", script.read_text())
        for number, flags in enumerate(commands if trainer else [], 1):
            assert trainer
            # These scripts have their data and rewards in Python, which a user would name.
            named = ["--dataset_name", "rows.jsonl", "--reward_funcs", "accuracy_reward"]
            words = [trainer[1].lower(), *named, *shlex.split(flags.replace("\\\n", " "))]
            yield Example(f"{script.name} {number}", words, {})


def is_grpo_or_ppo(words: list[str]) -> bool:
    """Of verl: on text or images, with any loss that it has for those two estimators."""
    settings = dict(word.lstrip("+").partition("=")[::2] for word in words)
    is_other = settings.get("distillation.enabled") == "True" or "video" in " ".join(words).lower()
    return settings.get("algorithm.adv_estimator", "gae") in ("grpo", "gae") and not is_other


def with_local_models(example: Example, folder: Path) -> Example:
    """A model of which the folder has a subfolder, by the last part of its path, is read from there."""
    words = []
    for word in example.words:
        name, _, path = word.partition("=")
        if name.endswith("model.path") and (folder / Path(path).name / "config.json").is_file():
            word = f"{name}={folder.absolute() / Path(path).name}"
        words.append(word)
    return example._replace(words=words)


def try_example(peer: str, example: Example, device: str, with_quote: bool) -> tuple[str, str]:
    """What came of it, and the details."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, text in example.files.items():
            Path(name).write_text(text)
        job_file = Path("job.yaml")
        try:
            project = import_job(peer, example.words, job_file, device)
        except JobError as error:
            names = re.findall(r"^  ([^\s=,:]+)", str(error), re.MULTILINE)
            return "refused", ", ".join(names) or str(error)
        try:
            if with_quote:
                quote = make_quote(job_file, project, None)
                plans = (quote.own, quote.tuned, quote.ours, quote.fewest)
                steps = [f"{plan.step_seconds:.0f} s" if plan and plan.fits else "-" for plan in plans]
                return "planned" if quote.ours else "no plan fits", " ".join(steps)
            loaded = load_for_planning(job_file, project, None)
            return "planned", f"{loaded.setup.plan(loaded.cluster).step_seconds:.0f} s"
        except NoFitError as error:
            return "no plan fits", str(error).splitlines()[-1]
        except (JobError, PlanError) as error:
            return "not planned", str(error).splitlines()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer", choices=["verl", "openrlhf", "trl"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="A pattern that an example's name must have.")
    parser.add_argument(
        "--quote", action="store_true", help="Also price the peer's layout, and the fewest GPUs."
    )
    parser.add_argument(
        "--models", type=Path, help="For verl: NAME/config.json of models that the planner lacks."
    )
    parser.add_argument("--device", default="h100")
    arguments = parser.parse_args()
    # Models are planned by their names.
    os.environ["HF_HUB_OFFLINE"] = "1"
    logging.disable()
    peer = arguments.peer
    examples = read_trl_examples(arguments.folder) if peer == "trl" else read_scripts(peer, arguments.folder)
    counts: dict[str, Counter[str]] = {}
    for example in list(examples):
        if re.search(arguments.only, example.name):
            if arguments.models:
                example = with_local_models(example, arguments.models)
            outcome, details = try_example(peer, example, arguments.device, arguments.quote)
            group = "Others" if peer == "verl" and not is_grpo_or_ppo(example.words) else "Examples"
            counts.setdefault(group, Counter())[outcome] += 1
            print(
                f"{example.name}{' (other)' if group == 'Others' else ''}: {outcome}: {details}", flush=True
            )
    for group, outcomes in counts.items():
        print(
            f"{group}: {outcomes.total()}; "
            + ", ".join(f"{name} {count}" for name, count in outcomes.items())
        )


if __name__ == "__main__":
    main()
