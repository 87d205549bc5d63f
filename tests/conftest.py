import os
from pathlib import Path

import pytest
from hypothesis import settings

import households

# The models here are tiny, and on a busy machine torch's threads spend their time waiting for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("TJPO_GYM_DATA")
    if not folder:
        pytest.skip("TJPO_GYM_DATA does not name the folder of reference data")
    return Path(folder)


@pytest.fixture(scope="session")
def homes(tmp_path_factory):
    """A data folder with the six small games: the new wording under train, and the old under valid_unseen."""
    folder = tmp_path_factory.mktemp("alfworld")
    for task_type in households.GAMES:
        for split, style in (("train", "new"), ("valid_unseen", "old")):
            households.write(folder, households.game(task_type, style), f"{task_type}-Home/trial_1", split)
    return folder
