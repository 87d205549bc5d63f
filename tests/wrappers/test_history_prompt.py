import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

from support import THREE_WAYS, Walk, full_stack, sokoban_at
from tjpo_gym.wrappers import HistoryPrompt, ParseAction


class Described(Walk):
    rules = "Mind the {braces}."

    def text(self):
        return f"at {self.place}"

    def info(self):
        return {"admissible_actions": ("forward", "back")} | ({} if self.received else {"task": "Go far."})


def test_the_default_prompt_keeps_the_task_and_the_latest_steps():
    env = HistoryPrompt(ParseAction(Described()), history=2)
    env.reset(seed=0)
    prompt, *_, info = [env.step(reply) for reply in ("<action>back</action>", "hm", "<action>back</action>")][-1]
    assert prompt == (
        "Mind the {braces}.\n\nTask: Go far.\n\n"
        "Recent steps:\nat -1\nAction: (invalid)\nat -1\nAction: back\n\n"
        "Current observation:\nat -2\n\nAdmissible actions: forward, back\n\n"
        "Reply with one action, as <action>...</action>."
    )
    assert info["raw_observation"] == "at -2"


def test_what_the_environment_lacks_is_left_out():
    observation = Walk().reset(seed=0)[0]
    expected = f"Current observation:\n{observation}\n\nReply with one action, as <action>...</action>."
    assert HistoryPrompt(Walk()).reset(seed=0)[0] == expected


def test_a_template_and_a_reset_that_forgets():
    env = HistoryPrompt(Described(), history=1, template="{history}|{observation}")
    env.reset(seed=0)
    assert env.step("back")[0] == "at 0\nAction: back|at -1"
    assert env.reset(seed=0)[0] == "|at 0"


def test_a_template_reads_the_latest_info():
    env = HistoryPrompt(sokoban_at(THREE_WAYS)[0], template="{info[player]} {info[player][1]}")
    env.reset(options={"task_id": THREE_WAYS})
    assert env.step("up")[0] == "(3, 3) 3"


@pytest.mark.parametrize("template", ["{board}", "{", "{0}", "{task.length}"])
def test_a_bad_template_is_refused_at_once(template):
    with pytest.raises(ValueError, match="may use the fields"):
        HistoryPrompt(Walk(), template=template)


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_the_whole_stack_passes_the_checker_and_is_rebuilt_from_its_spec():
    env = full_stack()
    check_env(env, skip_render_check=True)
    assert data_equivalence(gymnasium.make(env.spec).reset(seed=1), env.reset(seed=1))


@pytest.mark.parametrize(("limit", "steps_kept"), [(1000, 3), (70, 2), (40, 1), (1, 0)])
def test_a_prompt_that_does_not_fit_loses_its_oldest_steps_and_nothing_else(limit, steps_kept):
    prompts = []
    for options in ({"history": 5, "fits": lambda prompt: len(prompt) <= limit}, {"history": steps_kept}):
        env = HistoryPrompt(Walk(), template="{history}|{observation}", **options)
        env.reset(seed=0)
        prompts.append([env.step("back")[0] for _ in range(3)][-1])
    assert prompts[0] == prompts[1]
    assert prompts[0].count("Action") == steps_kept


def test_the_default_prompt_asks_for_a_thought_on_request():
    assert ["<think>" in HistoryPrompt(Walk(), think=think).reset(seed=0)[0] for think in (False, True)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("task", "observation", "prompt", "cut"),
    [
        ("Go.", "a" * 50 + "z" * 50, "Go.|aaa [... 94 characters cut ...] zzz", "observation"),
        ("G" * 60, "here", "GGGGG [... 55 characters cut ...] |here", "prompt"),
        ("Go.", "here", "Go.|here", ""),
    ],
)
def test_what_is_too_long_without_history_loses_its_middle(task, observation, prompt, cut):
    env = Walk()
    env.text, env.info = lambda: observation, lambda: {"task": task}
    shown, info = HistoryPrompt(env, template="{task}|{observation}", fits=lambda text: len(text) < 40).reset(seed=0)
    assert (shown, info["prompt_cut"], info["raw_observation"]) == (prompt, cut, observation)
