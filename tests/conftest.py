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
    """A data folder with the six small games: the downloaded wording under train, and the old under valid_unseen."""
    folder = tmp_path_factory.mktemp("alfworld")
    for task_type in households.GAMES:
        for split, style in (("train", "downloaded"), ("valid_unseen", "old")):
            households.write(folder, households.game(task_type, style), f"{task_type}-Home/trial_1", split)
    return folder


@pytest.fixture(params=[False, True], ids=["prompts-apart", "prompts-joined"])
def joining(request, monkeypatch):
    """Runs a test once as tiny models are run, and once as large ones are."""
    if request.param:
        monkeypatch.setattr("tjpo_gym.agents.model.packed_model._WEIGHTS_WORTH_JOINING", 0)
    return request.param


@pytest.fixture(scope="session")
def pretrained_name():
    from transformers import AutoConfig

    name = os.environ.get("TJPO_GYM_TEST_MODEL")
    if not name:
        pytest.skip("TJPO_GYM_TEST_MODEL names no model to download")
    try:
        AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    return name


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """The folder of a random Qwen2 with a chat template."""
    from plain import random_model

    folder = tmp_path_factory.mktemp("model")
    model, tokenizer = random_model("qwen2")
    tokenizer.chat_template = "User: {{ messages[0].content }}{% if add_generation_prompt %} Agent:{% endif %}"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
