"""The tier on the real CUDA builds. A fallback, an illegal call or an unexpected warning fails any of its tests."""

import os
import re

import pytest

ON_NULL_GPU = "NULL_GPU" in os.environ

# A line of any process that has one of these is a failure, unless it is expected.
ALARMS = re.compile(
    r"warning|^W\d{4} |traceback|null GPU:|does not work|could not be recorded|failed to", re.IGNORECASE
)
EXPECTED = re.compile(
    "|".join(
        [
            # `vllm download-kernels` fetches from outside hosts, so the tests do without it.
            "FlashInfer's precompiled kernels are missing",
            # Triton's kernels are tuned only for the sizes that vLLM's makers have tried.
            "Using default (MoE|LoRA kernel) config",
            # A default install lacks it, and a recurrent model says so.
            "flash-linear-attention does not work.*ModuleNotFoundError",
            # vLLM's own messages between pipeline stages cause these.
            "An unbatched P2P op",
            "The given buffer is not writable",
            # vLLM's Gemma 3 imports a name that transformers is about to drop.
            "`Gemma3ProcessorKwargs` is deprecated",
            # test_vllm.py asks for these.
            "Enforce eager set",
            "Inductor compilation was disabled by user settings",
        ]
    )
)


def unexpected_lines(text):
    return [line for line in text.splitlines() if ALARMS.search(line) and not EXPECTED.search(line)]


@pytest.fixture(autouse=True)
def nothing_unexpected(tmp_path_factory, monkeypatch, capfd, said, recwarn):
    """Gives the file in which the null GPU lists the calls that a real one would refuse."""
    faults = tmp_path_factory.mktemp("gpu") / "faults"
    faults.touch()
    monkeypatch.setenv("NULL_GPU_FAULTS", str(faults))
    # The processes that a test starts share one card.
    monkeypatch.setenv("NULL_GPU_CARD", str(faults.with_name("card")))
    yield faults
    assert faults.read_text() == ""
    printed = capfd.readouterr()
    assert unexpected_lines(printed.out + printed.err) == []
    assert [text for text in said if not EXPECTED.search(text)] == []
    # Python shows users no deprecation that a library's own code causes.
    assert [str(each.message) for each in recwarn if not issubclass(each.category, DeprecationWarning)] == []
