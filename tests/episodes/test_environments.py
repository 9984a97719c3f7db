"""Each convention's environment, real packages among them."""

import asyncio
import json
import pickle

import numpy as np
import pytest

from rlhf_ray.episodes.environment_copy import copy_environment
from rlhf_ray.episodes.episode import EpisodeLimits
from rlhf_ray.episodes.summary import episode_sample
from rlhf_ray.errors import JobError
from rlhf_ray.experiment.scorers import started_scorers

from .. import tiny
from .scripts import call, hosted, play, played, setup_of

GYM = """
class Game:
    def __init__(self, goal=2):
        self.goal, self.turns = goal, 0
    def reset(self, seed=None, options=None):
        self.row = options
        self.log("open")
        if options.get("fault") == "reset":
            raise OSError("no board")
        return options.get("first", ""), {}
    def step(self, text):
        self.turns += 1
        fault = self.row.get("fault")
        if fault == "hang":
            time.sleep(600)
        if fault == "exit":
            os._exit(1)
        mood = (HERE / "mood").read_text() if (HERE / "mood").exists() and self.turns > 1 else ""
        return f"saw {text}{mood}", float("nan") if fault == "nan" else 0.25, self.turns == self.goal, False, {}
    def close(self):
        self.log("close")
    def log(self, what):
        with open(HERE / "log", "a") as file:
            file.write(f"{what} {self.row.get('fault')}\\n")
"""
TRL = """
import threading
class Tally:
    def reset(self, prompt, answer, **_):
        self.total, self.goal, self.lock = 0, answer, threading.Lock()
        return f" to {answer}"
    def increase(self, by: int) -> int:
        '''Raises the total.

        Args:
            by: How much.
        '''
        self.total += by
        return self.total
    async def look(self) -> str:
        '''Shows it.'''
        return f"at {self.total}"
    def get_reward(self):
        return float(self.total == self.goal)
    @property
    def distance(self):
        return self.goal - self.total

def from_trl(completions, environments, **_):
    assert [message["role"] for message in completions[0]] == ["assistant", "tool", "tool", "tool", "assistant"]
    return [10 * each.total + each.distance for each in environments]

def from_verl(solution_str, ground_truth, extra_info, **_):
    assert extra_info["messages"][3]["content"] == "at 4"
    return extra_info["num_turns"] + 100 * ("at 4" in solution_str)
"""
INFO = """
class Gem:
    def reset(self, seed=None):
        return "Begin.", {"prefix": "Rules. ", "suffix": "Board"}
    def step(self, text):
        return "42", 0.0, False, False, {"prefix": "Rules. ", "suffix": "Board", "use_tool": True}

class Gymnasium(Gem):
    observation_space = None
"""
OPENRLHF = """
import numpy
class Instance:
    async def reset(self, states, **kwargs):
        return {"observation": states["observation"] + "!"}
    async def step(self, states, **kwargs):
        right = states["action_text"] == str(states["label"])
        return {"rewards": numpy.float32(right), "environment_feedback": "<|im_start|>again", "done": right}

class AgentExecutor:
    def __init__(self):
        self.agent_instance_cls = Instance
    async def execute(self): ...
"""


def test_gymnasiums_convention_and_its_faults(model, code, tmp_path):
    faults = ["reset", "hang", "exit", "nan"]
    rows = [{"prompt": "go", "first": "a board"}, {"prompt": "go", "first": ""}, {"first": "no prompt"}]
    rows += [{"prompt": "go", "first": "", "fault": fault} for fault in faults]
    setup = setup_of(model, {"environment": f"{code(GYM)}:Game", "timeout": 2}, rows)
    first, empty, own, *failed = play(setup, *[["a", "b", "c"]] * len(rows))
    assert [message["content"] for message in first.summary.messages] == ["go", "a board", "a", "saw a", "b"]
    assert first.text + "\n" == setup.resolved.tokenizers["actor"].apply_chat_template(
        first.summary.messages, tokenize=False
    )
    assert (first.summary.reward, first.state.truncated, first.trained) == (
        0.5,
        False,
        "a<|im_end|>b<|im_end|>",
    )
    assert [one.summary.messages[: one.summary.prompt_messages] for one in (empty, own)] == [
        [{"role": "user", "content": content}] for content in ("go", "no prompt")
    ]
    causes = ["OSError: no board", "time.sleep(600)", "ended its process", "finite number"]
    for one, cause in zip(failed, causes, strict=True):
        assert cause in one.summary.failure and one.summary.reward is None
    assert [one.summary.at_fault for one in failed] == [False, True, True, True]
    logged = (tmp_path / "log").read_text().splitlines()
    closed = sorted(line.split()[1] for line in logged if line.startswith("close"))
    assert closed == ["None"] * 3 + ["hang", "nan", "reset"] and len(logged) == len(rows) + len(closed)


@pytest.mark.parametrize(
    "limits, turns, trained, cut_by",
    [
        ({"max_turns": 2}, 2, "xxxx<|im_end|>" * 2, "max_turns"),
        ({"max_turn_tokens": 3, "max_turns": 3}, 3, "xxx" * 3, "max_turns"),
        ({"max_new_tokens": 7}, 2, "xxxx<|im_end|>xx", "max_new_tokens"),
        ({"max_episode_tokens": 20}, 1, "xxxx<|im_end|>", "max_episode_tokens"),
    ],
)
def test_each_limit_ends_an_episode_as_truncated_with_its_reward(model, code, limits, turns, trained, cut_by):
    setup = setup_of(model, {"environment": {"class": f"{code(GYM)}:Game", "kwargs": {"goal": 9}}, **limits})
    (one,) = play(setup, ["xxxx"] * 9)
    assert (len(one.summary.texts), one.trained, one.state.truncated, one.summary.reward) == (
        turns,
        trained,
        True,
        turns / 4,
    )
    assert one.summary.cut_by == cut_by
    assert one.text.count("xx<|im_end|>\n<|im_start|>user") == turns - 1  # also where the turn was cut


def test_trls_convention_and_what_rewards_see_of_it(model, code):
    file = code(TRL)
    rewards = [{"function": f"{file}:{name}"} for name in ("from_trl", "from_verl")]
    setup = setup_of(model, {"environment": f"{file}:Tally"}, rewards=rewards, chat=True)
    some = call("increase", by=4) + call("increase", by="x") + call("look")
    right, near = play(setup, [call("increase", by=5), "."], [some, "Enough."])
    assert right.summary.messages[0]["content"] == "go to 5" and "get_reward" not in right.text
    assert (right.summary.reward, near.summary.reward, near.summary.tool_errors) == (1, 0, 1)
    state, (example,) = near.state, setup.train.take([0])
    sample = episode_sample(
        setup.prepared.decoders["actor_gen"],
        example,
        state.tokens,
        state.trained,
        state.summary,
        state.environment,
    )
    with started_scorers(setup) as scorers:
        assert [scorer.score([sample], 1).values[0] for scorer in scorers.values()] == [41, 4]


def test_a_reward_cannot_take_a_default_for_an_attribute_that_was_not_copied():
    class Log:
        lines = ()

    log = Log()
    log.lines = ["x" * 2**21]
    log.count = 1
    copy = pickle.loads(copy_environment(log))
    assert copy.count == 1
    with pytest.raises(RuntimeError, match="no copy of the environment's `lines`"):
        len(copy.lines)


def test_openrlhfs_convention_adds_raw_text(model, code):
    (one,) = play(setup_of(model, {"environment": f"{code(OPENRLHF)}:AgentExecutor"}), ["4", "5"])
    assert (one.text, one.summary.reward) == ("go!4<|im_end|><|im_start|>again5<|im_end|>", 1)
    assert tiny.START_ID in one.state.tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    "game, moves",
    [
        ("GuessTheNumber-v0-easy", ["5", "8", "2", "9", "1"]),
        ("Sudoku-v0-easy", ["1 1 1", "2 3 4", "4 4 2", "3 1 3"]),
        ("Minesweeper-v0-easy", ["reveal 0 0", "flag 4 4", "reveal 3 1", "reveal 2 4"]),
    ],
)
def test_the_model_sees_of_gems_games_what_gems_own_wrapper_shows(model, game, moves):
    import gem
    from gem.wrappers.wrapper_factory import WRAPPER_FACTORY

    turns = [f"\\boxed{{{move}}}" for move in moves]
    environment = {"class": "gem:make", "kwargs": {"env_id": f"game:{game}"}}
    setup = setup_of(model, {"environment": environment, "max_turns": len(turns)}, [{"seed": 3}, {"seed": 4}])
    for seed, one in zip((3, 4), play(setup, turns, turns), strict=True):
        wrapped = WRAPPER_FACTORY["concat"](gem.make(f"game:{game}"))
        shown, info = wrapped.reset(seed)
        seen = [shown]
        total = 0.0
        for turn in turns:
            history = shown.removesuffix(info["suffix"])  # which the wrapper repeats
            shown, reward, ended, cut, info = wrapped.step(turn)
            total += reward
            if ended or cut:
                break
            seen.append(shown.removeprefix(history))
        assert [message["content"] for message in one.summary.messages[::2]] == seen[: len(turns)]
        assert len(seen) > 1 and one.summary.reward == total


def test_gems_prefix_and_tool_results_and_an_info_that_is_private(model, code):
    file = code(INFO)
    (gems,) = play(setup_of(model, {"environment": f"{file}:Gem", "max_turns": 2}), ["a", "b"])
    assert [(message["role"], message["content"]) for message in gems.summary.messages[1:4]] == [
        ("user", "Rules. Begin.\nBoard"),
        ("assistant", "a"),
        ("tool", "42\nBoard"),
    ]
    (gymnasiums,) = play(setup_of(model, {"environment": f"{file}:Gymnasium", "max_turns": 2}), ["a", "b"])
    assert gymnasiums.said("user") == ["42"] and "Board" not in gymnasiums.text


@pytest.mark.slow
def test_skyrls_own_gsm8k(model):
    row = {"prompt": [{"role": "user", "content": "2+3?"}], "reward_spec": {"ground_truth": "5"}}
    setup = setup_of(model, {"environment": "skyrl_gym.envs.gsm8k.env:GSM8kEnv"}, [row])
    assert [one.summary.reward for one in play(setup, ["#### 5"], ["#### 6"])] == [1, 0]


def test_a_saved_episode_keeps_its_turns_only_while_its_environment_repeats_itself(model, code, tmp_path):
    setup = setup_of(
        model, {"environment": {"class": f"{code(GYM)}:Game", "kwargs": {"goal": 3}}, "concurrency": 1}
    )
    a, b, c, d = setup.resolved.tokenizers["actor"].encode("wxyz")
    saved, none = np.array([a, tiny.EOS_ID, b, tiny.EOS_ID, c], np.int32), np.zeros(0, np.int32)

    async def work(host, spec, examples):
        limits = EpisodeLimits.of(spec.generation, spec.sampling, spec.max_context)

        async def advance(name, drawn, seen=None, pause=False):
            return await asyncio.wait_for(
                host.advance(name, 0, examples[0], 0, limits, drawn, seen, pause), 30
            )

        await advance("first", none)
        seen, states = (await advance("first", saved, pause=True)).tokens, []  # it frees the one seat
        for name in ("same", "changed"):
            await advance(name, saved, seen)
            states.append(await advance(name, np.append(saved, [d, tiny.EOS_ID])))
            (tmp_path / "mood").write_text(" gladly")
        return states

    same, changed = (played(setup, state) for state in hosted(setup, work))
    assert same.summary.texts == ["w", "x", "yz"] and changed.summary.texts == ["w", "x", "z"]
    assert changed.state.standing.tolist() == [True] * 4 + [False, True, True]
    assert "gladly" in json.dumps(changed.summary.messages)


@pytest.mark.parametrize(
    "source, message",
    [
        ("class E: pass", "neither `reset` nor `init`"),
        (
            "class E:\n    def __init__(self, size): pass",
            "cannot be called with the kwargs {}: missing .* 'size'",
        ),
        ("class G:\n    def reset(self): pass\nE = G()", "Give its class"),
    ],
)
def test_an_environment_that_cannot_work_is_refused(model, code, source, message):
    with pytest.raises(JobError, match=f"generation.environment: .*{message}"):
        setup_of(model, {"environment": f"{code(source)}:E"})


COIN = """
import torch

class Game:
    def reset(self, seed=None, options=None):
        return "", {}

    def step(self, text):
        return "", torch.rand(1).item(), True, False, {}
"""


@pytest.mark.slow
def test_torchs_global_generator_has_the_episodes_seed(model, code):
    import torch

    setup = setup_of(model, {"environment": f"{code(COIN)}:Game"}, [{"seed": 3}, {"seed": 4}])
    rewards = [one.summary.reward for one in play(setup, ["a"], ["a"])]
    assert rewards == [torch.rand(1, generator=torch.Generator().manual_seed(seed)).item() for seed in (3, 4)]
