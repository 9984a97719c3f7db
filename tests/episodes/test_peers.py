"""One scripted episode, played by our code and by TRL's or verl's own, gives a reward the same."""

import ast
import copy
import json
import shutil
from pathlib import Path

import pytest

from rlhf_ray.episodes.summary import episode_sample
from rlhf_ray.episodes.tools import FunctionTool
from rlhf_ray.errors import JobError
from rlhf_ray.experiment.scorers import started_scorers
from rlhf_ray.util.user_code import load_file

from .. import plain, tiny
from ..fixtures.peers import verl_episode
from .scripts import play, setup_of

VERL = json.loads(Path(verl_episode.__file__).with_name("episode.json").read_text())
TRL = """
import sqlite3

def query(sql: str) -> list[tuple]:
    '''Asks the database.

    Args:
        sql: A statement.
    '''
    return sqlite3.connect(":memory:").execute(sql).fetchall()

class Cart:
    def reset(self, prompt, answer, **_):
        self.items = []
        return f" Buy {answer}."

    def add(self, item: str) -> dict:
        '''Adds an item.

        Args:
            item: Which.
        '''
        self.items.append(item)
        return {"items": len(self.items), "full": False}

    async def describe(self) -> str:
        '''Describes the cart.'''
        return "a cart " * 100

def score(prompts, completions, environments, answer, **_):
    def plain(message):
        calls = [call["function"] for call in message.get("tool_calls", [])]
        return message["role"], message.get("name"), message["content"], calls

    turns = [plain(message) for message in completions[0]]
    (HERE / "seen").write_text(repr([prompts[0], turns, environments[0].items, answer[0]]))
    return [0.0] * len(completions)
"""


def calls(*called):
    written = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in called)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)


def scores_of(setup, one):
    (example,) = setup.train.take([0])
    state = one.state
    decoder = setup.prepared.decoders["actor_gen"]
    sample = episode_sample(decoder, example, state.tokens, state.trained, state.summary, state.environment)
    with started_scorers(setup) as scorers:
        (scorer,) = scorers.values()
        return scorer.score([sample], 1)


def play_in_trl(model, template, user, row, turns, folder):
    """Its own trainer, with a script in the place of sampling."""
    import datasets
    import trl

    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template.read_text()
    script = iter(turns)

    class Scripted(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            ids = [*tokenizer.encode(next(script)), tiny.EOS_ID]
            return [list(ids) for _ in prompt_ids], None, None

    config = trl.GRPOConfig(
        folder,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=4000,
        use_cpu=True,
        bf16=False,
    )
    trainer = Scripted(
        plain.language_model(model),
        reward_funcs=user.score,
        args=config,
        train_dataset=datasets.Dataset.from_list([row]),
        processing_class=tokenizer,
        tools=[user.query],
        environment_factory=user.Cart,
    )
    trainer.model.train()
    trainer._generate_and_score_completions([copy.deepcopy(row) for _ in range(2)])


@pytest.mark.slow
def test_a_reward_gets_what_trls_own_trainer_gives_it(model, code, tmp_path):
    import trl

    template = Path(trl.__file__).parent / "chat_templates/qwen3.jinja"
    file = code(TRL, "shopping.py")
    row = {"prompt": [{"role": "user", "content": "go"}], "answer": "milk"}
    turns = [
        calls(("query", {"sql": "select 1, 'é', null, x'00' union select 2.5, '', 0, 3"})),
        calls(("query", {"sql": "select 1 where 0"}), ("query", {"sql": "selec"})),
        calls(("add", {"item": "milk"}), ("describe", {})),
        "Done.",
    ]
    play_in_trl(model, template, load_file(file), row, turns, tmp_path / "trl")
    wanted = ast.literal_eval((tmp_path / "seen").read_text())
    (tmp_path / "seen").unlink()

    generation = {"tools": [f"{file}:query"], "environment": f"{file}:Cart", "max_observation_tokens": 100}
    setup = setup_of(model, generation, [row], [{"function": f"{file}:score"}], chat_template=str(template))
    (one,) = play(setup, turns)
    scores_of(setup, one)
    assert ast.literal_eval((tmp_path / "seen").read_text()) == wanted
    assert wanted[1][1][2] == [(1, "é", None, b"\0"), (2.5, "", 0, 3)] and len(wanted[1]) == 9
    assert one.said("tool")[3] == '{"items": 1, "full": false}' and "cut" in one.said("tool")[4]


def test_a_reward_gets_what_verls_own_agent_loop_gives_it(model, tmp_path, monkeypatch):
    file = shutil.copy(verl_episode.__file__, tmp_path)
    (tmp_path / "tools.yaml").write_text(verl_episode.TOOL_CONFIG)
    generation = {"tools": [str(tmp_path / "tools.yaml")]}
    with pytest.raises(JobError, match=r"tools\[0\].config.unit cannot be resolved: .*COUNTER_UNIT"):
        setup_of(model, generation)
    for name, value in verl_episode.VARIABLES.items():
        monkeypatch.setenv(name, value)
    setup = setup_of(model, generation, [verl_episode.ROW], [{"function": f"{file}:score"}])
    (one,) = play(setup, verl_episode.TURNS)
    scores = scores_of(setup, one)
    assert setup.resolved.interfaces["actor_gen"].schemas == VERL["schemas"]
    for place in (0, 1, 4):  # the others are errors, in words of our own
        assert one.said("tool")[place] == VERL["results"][place]
    assert (scores.values[0], scores.extras[0]["seen"]) == (VERL["reward"]["score"], VERL["reward"]["seen"])


def test_what_verls_function_returns_is_read_as_verl_reads_it():
    for returned, wanted in zip(verl_episode.RETURNED, VERL["returned"], strict=True):
        result = FunctionTool(lambda returned=returned: returned, verl_schema={}).call({}, {})
        assert [result.text, result.reward] == wanted
