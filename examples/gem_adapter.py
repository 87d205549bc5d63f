"""Short names for some of GEM's games, on the built-in adapter `tjpo_gym/GEM-v0`.

pip install ".[gem]"
tjpo check gem_adapter:GuessTheNumber-v0
tjpo train tiny --env gem_adapter:GuessTheNumber-v0
tjpo train llm --env gem_adapter:Gem-v0 --env-kwargs game=game:Wordle-v0-easy
"""

import gymnasium

import tjpo_gym  # noqa: F401

ADAPTER = gymnasium.spec("tjpo_gym/GEM-v0").entry_point

gymnasium.register("Gem-v0", ADAPTER)
gymnasium.register("GuessTheNumber-v0", ADAPTER, kwargs={"game": "game:GuessTheNumber-v0-easy"})
gymnasium.register("TowerOfHanoi-v0", ADAPTER, kwargs={"game": "game:TowerofHanoi-v0-easy"})
