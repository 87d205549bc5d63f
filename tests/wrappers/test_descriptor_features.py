import gymnasium
import numpy as np
import pytest

from support import Walk, full_stack
from tjpo_gym import GroupRunner, Reply
from tjpo_gym.wrappers import DescriptorFeatures


def labelled(function, *labels):
    function.labels = labels
    return function


def sloppy_player(turns):
    replies = ["<action>up</action>", "<action>left</action>", "<action>down</action>", "<action>fly</action>", "left"]
    return [Reply(str(turn.rng.choice(replies))) for turn in turns]


@pytest.mark.parametrize("name", ["direction", "spatial"])
def test_features_add_up_to_the_descriptor_of_the_recorded_episode(name):
    descriptor = full_stack().get_wrapper_attr("descriptors")[name]
    with GroupRunner(full_stack) as runner:
        episodes = [episode for group in runner.collect(sloppy_player, range(4)) for episode in group.episodes]
    for episode in episodes:
        infos = [episode.initial_info, *(step.info for step in episode.steps)]
        counts = sum(info["features"][name] for info in infos)
        assert infos[-1]["descriptors"][name].tolist() == descriptor(episode).tolist()
        assert descriptor(episode) * counts.sum() == pytest.approx(counts)
        vectors = [info[key][name] for info in infos for key in ("features", "descriptors")]
        assert {(vector.dtype, vector.shape) for vector in vectors} == {
            (np.dtype("float64"), (len(descriptor.labels),))
        }


def test_a_plain_descriptor_on_a_stock_environment_gives_its_change_as_features():
    squared_length = labelled(lambda episode: [1 + len(episode.steps) ** 2], "size")
    env = DescriptorFeatures(gymnasium.make("CartPole-v1"), {"d": squared_length})
    for _ in range(2):
        infos = [env.reset(seed=0)[1], *(env.step(0)[4] for _ in range(3))]
        assert [info["descriptors"]["d"][0] for info in infos] == [1, 2, 5, 10]
        assert [info["features"]["d"][0] for info in infos] == [1, 1, 3, 5]


@pytest.mark.parametrize("bad", [[float("nan")], [1, 2]])
def test_a_bad_value_is_reported_with_its_task_and_step(bad):
    env = DescriptorFeatures(Walk(), {"d": labelled(lambda episode: bad if episode.steps else [0], "x")})
    env.reset(seed=0)
    with pytest.raises(
        ValueError, match=r"descriptor 'd' \(File .*test_descriptor_features.py.*at step 1 of task 'at 0 of"
    ):
        env.step("back")


def test_a_descriptor_needs_labels():
    with pytest.raises(ValueError, match="callable with `labels`"):
        DescriptorFeatures(Walk(), {"d": len})
