import pytest

from .. import tiny


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Tools' schemas take many positions, at a token for each byte."""
    return tiny.save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


@pytest.fixture
def code(tmp_path):
    """Writes a user's file, in which `HERE` is its folder."""

    def write(text, name="user.py"):
        (tmp_path / name).write_text(
            f"import asyncio, os, pathlib, time\nHERE = pathlib.Path({str(tmp_path)!r})\n{text}"
        )
        return str(tmp_path / name)

    return write
