import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

from support import SOKOBAN, THREE_WAYS, full_stack, sokoban_at

MOVES = ("up", "down", "left", "right")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kwargs", [{}, {"split": "test", "num_levels": 20}, {"size": (6, 7), "boxes": 2}])
def test_passes_gymnasiums_checker(kwargs):
    check_env(gymnasium.make(SOKOBAN, **kwargs).unwrapped)


@pytest.mark.parametrize("make", [lambda: gymnasium.make(SOKOBAN), full_stack], ids=["bare", "wrapped"])
def test_sync_and_async_vectors_agree(make):
    sync, parallel = gymnasium.vector.SyncVectorEnv([make] * 3), gymnasium.vector.AsyncVectorEnv([make] * 3)
    start = parallel.reset(seed=5)
    assert start[0][1] == make().reset(seed=6)[0]
    assert data_equivalence(sync.reset(seed=5), start, exact=True)
    sync.action_space.seed(0)
    for _ in range(40):  # Past the step limit, so through autoresets.
        actions = sync.action_space.sample()
        assert data_equivalence(sync.step(actions), parallel.step(actions), exact=True)
    parallel.close()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("size", "boxes", "levels"), [((6, 6), 1, 60), ((6, 7), 2, 120), ((7, 7), 3, 6)])
def test_rules_and_rewards_match_gym_sokoban_move_for_move(size, boxes, levels):
    from gym_sokoban.envs import SokobanEnv

    env = gymnasium.make(SOKOBAN, size=size, boxes=boxes, render_mode="ansi", max_steps=30)
    rng, rewards = np.random.default_rng(0), set()
    for seed in range(levels):
        env.reset(seed=seed)
        board = np.array([list(row) for row in env.render().splitlines()])
        theirs = SokobanEnv(dim_room=size, num_boxes=boxes, max_steps=30, reset=False)
        theirs.room_fixed = np.select([board == "#", board == "."], [0, 2], 1)
        theirs.room_state = np.select([board == "$", board == "@"], [4, 5], theirs.room_fixed)
        theirs.player_position, theirs.num_env_steps = np.argwhere(board == "@")[0], 0
        done = False
        while not done:
            move = env.unwrapped.expert_action() if rng.random() < 0.6 else MOVES[rng.integers(4)]
            _, reward, terminated, truncated, info = env.step(move)
            _, their_reward, done, their_info = theirs.step(1 + MOVES.index(move), "tiny_rgb_array")
            codes = theirs.room_state + ((theirs.room_state == 5) & (theirs.room_fixed == 2))
            assert env.render() == "\n".join("".join("# .*$@+"[code] for code in row) for row in codes)
            assert (reward, terminated or truncated) == (their_reward, done)
            assert info["is_success"] == terminated == their_info.get("all_boxes_on_target", False)
            rewards.add(round(reward, 1))
    assert rewards == ({-0.1, 10.9} if boxes == 1 else {-1.1, -0.1, 0.9, 10.9})


def test_observation_and_renders():
    board = "#######|#+$-*-#|#######"
    env, observation, _ = sokoban_at(board, render_mode="ansi")
    assert observation == "# # # # # # #\n# S X _ * _ #\n# # # # # # #"
    assert env.render() == "#######\n#+$ * #\n#######"
    image = sokoban_at(board, render_mode="rgb_array")[0].render()
    assert (image.shape, image.dtype) == ((48, 112, 3), np.uint8)
    assert len({tuple(image[24, 16 * column + 8]) for column in range(5)}) == 5


def test_an_unknown_command_costs_a_step_and_changes_nothing():
    env, observation, first = sokoban_at(THREE_WAYS, max_steps=2)
    assert env.step("jump") == (observation, -0.1, False, False, first | {"action_valid": False})
    _, _, terminated, truncated, info = env.step(" Up\n")
    assert (terminated, truncated, info["is_success"], info["player"]) == (False, True, False, (3, 3))


def test_a_win_on_the_last_step_counts_and_is_paid_once():
    env, _, _ = sokoban_at("#####|#@$.#|#####", max_steps=1)
    assert env.step("right")[1:4] == (10.9, True, False)
    assert env.step("left")[1:4] == (0, True, False)


def test_info_has_the_same_keys_and_types_throughout():
    env, _, first = sokoban_at(THREE_WAYS)
    for command in ("jump", "left", "left", "up", "up"):
        info = env.step(command)[4]
        assert {key: type(value) for key, value in info.items()} == {key: type(value) for key, value in first.items()}


def test_the_expert_takes_every_shortest_solution_and_no_other():
    env, _, info = sokoban_at(THREE_WAYS)
    assert (info["solution_length"], info["shortest_solutions"]) == (4, 3)
    played = set()
    for seed in range(40):
        env.reset(seed=seed, options={"task_id": THREE_WAYS})
        moves = []
        for _ in range(4):
            moves.append(env.unwrapped.expert_action())
            env.step(moves[-1])
        played.add(" ".join(moves))
    assert played == {"left left up up", "left up left up", "up left left up"}


def test_the_expert_recovers_from_a_detour():
    env, _, _ = sokoban_at(THREE_WAYS)
    env.step("right")
    assert [env.step(env.unwrapped.expert_action())[2] for _ in range(5)] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"size": 4}, "one side must be at least 5"),
        ({"size": (2, 9)}, "board size.* from 3 to 30; got 2"),
        ({"size": 1000}, "from 3 to 30; got 1000"),
        ({"size": "6x6"}, "got '6x6'"),
        ({"boxes": 8}, "boxes on a 6 x 6 board must be a whole number from 1 to 7"),
        ({"split": "valid"}, "split must be one of 'train', 'test'"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"min_solutions": 3, "max_solutions": 2}, "max_solutions must be a whole number of at least 3"),
    ],
)
def test_bad_settings_are_named(kwargs, message):
    with pytest.raises(ValueError, match=message):
        gymnasium.make(SOKOBAN, **kwargs)


@pytest.mark.parametrize("task_id", ["", "nonsense", "#####|#@$.#|#####", THREE_WAYS.replace("@", "-"), 7])
def test_an_unknown_task_id_is_refused(task_id):
    with pytest.raises(ValueError, match="is not a train level"):
        gymnasium.make(SOKOBAN).reset(options={"task_id": task_id})


def test_the_observation_can_leave_out_the_outer_wall():
    assert sokoban_at(THREE_WAYS, outer_wall=False)[1] == "O _ _ _\nX _ _ _\n_ _ _ _\n_ _ P _"
