import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from households import ALFWORLD, ENGINES, GAMES
from support import full_stack
from tjpo_gym import Episode, GroupRunner, Step
from tjpo_gym.errors import InputError
from tjpo_gym.rollout.players import random_player

HOT_APPLE = "pick_heat_then_place_in_recep-Home/trial_1"


def play(homes, commands, task_id=HOT_APPLE, **kwargs):
    with gymnasium.make(ALFWORLD, data_dir=homes, **kwargs) as env:
        start = env.reset(seed=0, options={"task_id": task_id})
        results = [(command, env.step(command)) for command in commands.split(", ")]
    return Episode(
        task_id, *start, [Step(result[0], command, result[1], result[4]) for command, result in results], False
    )


def test_it_passes_gymnasiums_checker(homes):
    check_env(gymnasium.make(ALFWORLD, data_dir=homes).unwrapped)


def test_sync_and_async_vectors_agree(homes):
    transcripts = []
    for mode in ("sync", "async"):
        envs = gymnasium.make_vec(ALFWORLD, 3, vectorization_mode=mode, data_dir=homes)
        transcripts.append([envs.reset(seed=1)[0], envs.step(("go to desk 1", "go to fridge 1", "dance"))[0]])
        envs.close()
    assert transcripts[0] == transcripts[1]
    assert transcripts[0][1][1:] == ("You arrive at fridge 1. The fridge 1 is closed.", "Nothing happens.")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.slow
def test_workers_play_as_the_trainers_process_does(homes, engine):
    def collect(workers):
        def make():
            return full_stack(gymnasium.make(ALFWORLD, data_dir=homes, engine=engine), limit=5)

        with GroupRunner(make, group_size=2, workers=workers) as runner:
            groups = runner.collect(random_player, [0, HOT_APPLE])
        return [[step.observation for step in episode.steps] for group in groups for episode in group.episodes]

    assert collect(0) == collect(2)


def test_seeds_reach_every_game_and_the_filter_keeps_its_types(homes):
    def types_drawn(**kwargs):
        env = gymnasium.make(ALFWORLD, data_dir=homes, **kwargs)
        return {env.reset(seed=seed)[1]["task_type"] for seed in range(60)}

    assert types_drawn() == set(GAMES)
    assert types_drawn(task_types=list(GAMES)[:2]) == set(list(GAMES)[:2])


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"split": "test"}, "split must be one of 'train', 'valid_train', 'valid_seen', 'valid_unseen'"),
        ({"engine": "quick"}, "engine must be one of"),
        ({"task_types": ["heat"]}, "task_types must be one of 'pick_and_place_simple'"),
        ({"task_types": []}, "task_types must be one of"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"split": "valid_seen"}, "no ALFWorld games at .*valid_seen"),
        ({"task_id": "../valid_unseen/" + HOT_APPLE}, "is not a playable game"),
        ({"task_types": "pick_and_place_simple"}, "is not a playable game"),
    ],
)
def test_a_wrong_argument_is_named(homes, kwargs, message):
    with pytest.raises(InputError, match=message):
        play(homes, "look", **kwargs)


def test_running_out_of_time_is_no_success(homes):
    env = gymnasium.make(ALFWORLD, data_dir=homes, max_steps=2)
    env.reset(seed=0)
    results = [env.step(command) for command in ("look", "dance", "go to desk 1")]
    assert [result[1:4] for result in results] == [(0, False, False), (0, False, True), (0, False, True)]
    assert not any(result[4]["is_success"] for result in results)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_state_key_follows_the_state_and_not_the_text(homes, engine):
    commands = "dance, go to fridge 1, dance, open fridge 1, close fridge 1, go to desk 1, go to fridge 1, look"
    episode = play(homes, commands, engine=engine)
    keys = [info["state_key"] for info in (episode.initial_info, *(step.info for step in episode.steps))]
    assert [keys.index(key) for key in keys] == [0, 0, 2, 2, 4, 2, 6, 2, 2]
    assert play(homes, "look", "pick_and_place_simple-Home/trial_1").initial_info["state_key"] != keys[0]


@pytest.mark.parametrize(
    ("split", "put"), [("train", "move pen 1 to desk 1"), ("valid_unseen", "put pen 1 in/on desk 1")]
)
def test_the_descriptors_count_accepted_commands(homes, split, put):
    commands = f"go to cabinet 1, go to cabinet 2, go to cabinet 2, go to desk 1, take pen 1 from desk 1, {put}, fly"
    episode = play(homes, commands, split=split)
    descriptors = gymnasium.make(ALFWORLD, data_dir=homes).get_wrapper_attr("descriptors")
    shares = {
        name: {label: share for label, share in zip(descriptor.labels, descriptor(episode), strict=True) if share}
        for name, descriptor in descriptors.items()
    }
    assert shares == {"action": {"go to": 0.6, "take": 0.2, "put": 0.2}, "location": {"cabinet": 2 / 3, "desk": 1 / 3}}
    assert len(descriptors["action"].labels) == 15


def test_the_notes_hold_what_the_player_has_been_shown(homes):
    commands = (
        "go to cabinet 2, open cabinet 2, go to drawer 1, examine countertop 1, take apple 1 from countertop 1, "
        "go to fridge 1, cool apple 1 with fridge 1, go to microwave 1, heat apple 1 with microwave 1"
    )
    episode = play(homes, commands)
    notes = [step.info["notes"] for step in episode.steps]
    rest = "desk 1 drawer 1 fridge 1 microwave 1 sinkbasin 1"
    assert episode.initial_info["notes"] == f"Unsearched cabinet 2 countertop 1 {rest}"
    assert notes[0] == f"Unsearched cabinet 1 countertop 1 {rest}\nHere unsearched closed cabinet 2"
    assert notes[2].splitlines()[1:] == [
        "Seen apple 2 at cabinet 2",
        "Here unsearched countertop 1 unsearched closed drawer 1",
    ]
    assert notes[3].splitlines()[1] == "Seen apple 2 at cabinet 2 apple 1 here at countertop 1"
    assert notes[5].splitlines()[2] == "Here unsearched closed * fridge 1"
    assert notes[-1] == (
        "Unsearched cabinet 1 desk 1 drawer 1 fridge 1 sinkbasin 1\nSeen apple 2 at cabinet 2\n"
        "Here unsearched closed microwave 1\nHolding hot * apple 1"
    )
