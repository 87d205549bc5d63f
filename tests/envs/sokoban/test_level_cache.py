import gymnasium

from tjpo_gym import user_cache
from tjpo_gym.envs.sokoban import levels


def test_a_list_that_was_slow_to_find_is_read_again_unless_it_is_damaged(tmp_path, monkeypatch):
    def listed(count=6):
        levels.list_levels.cache_clear()
        source = gymnasium.make("tjpo_gym/Sokoban-v0", min_solutions=2).unwrapped._levels._source
        return list(levels.list_levels(source, count).items())

    searches = []
    find = levels._find_levels
    monkeypatch.setattr(levels, "_find_levels", lambda *given: searches.append(given) or find(*given))
    monkeypatch.setattr(user_cache, "_SECONDS_WORTH_KEEPING", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    found = listed()
    assert (listed(), len(searches)) == (found, 1)
    (path,) = tmp_path.rglob("*.json")
    path.write_text(path.read_text().replace(found[0][0], found[1][0]))
    assert (listed(), len(searches)) == (found, 2)
    assert listed(3) == found[:3]
