import pytest
from gymnasium.vector import AsyncVectorEnv

from support import Walk
from tjpo_gym.spaces import SHARED_BYTES


class Echo(Walk):
    def step(self, action):
        return action, 0.0, False, False, {}


def test_any_text_survives_shared_memory():
    envs = AsyncVectorEnv([Echo, Echo])
    envs.reset(seed=0)
    batches = [("a long first line\n\tsecond", "größe 箱 \0 end"), ("", "x" * SHARED_BYTES), ("short", " ")]
    assert [envs.step(batch)[0] for batch in batches] == batches
    envs.close()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_text_too_long_for_shared_memory_is_refused():
    envs = AsyncVectorEnv([Echo])
    envs.reset(seed=0)
    with pytest.raises(ValueError, match="shared_memory=False"):
        envs.step(["x" * (SHARED_BYTES + 1)])
    envs.close(terminate=True)
