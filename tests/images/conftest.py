from functools import cache

import pytest

from . import seeing


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    """Gives the folder of a family's tiny model."""

    @cache
    def folder(family, seed=0):
        return seeing.save_model(tmp_path_factory.mktemp(family), family, seed)

    return folder
