"""An episode's route: what is left of it once its wasted moves are taken out."""

from dataclasses import replace

from tjpo_gym.contract.conventions import state_of
from tjpo_gym.records import Episode, Group, Step


def erase_loops(episode: Episode) -> Episode:
    """Remove every stretch that returns to an earlier state. The last step stays, since it ended the episode."""
    route: list[Step] = []
    length_at = {state_of(episode.initial_observation, episode.initial_info): 0}
    for step in episode.steps[:-1]:
        state = state_of(step.observation, step.info)
        route.append(step)
        del route[length_at.setdefault(state, len(route)) :]
        while len(length_at) > len(route) + 1:
            length_at.popitem()
    return replace(episode, steps=(*route, *episode.steps[-1:]))


def commands_of(episode: Episode) -> tuple[str, ...]:
    return tuple(step.command for step in episode.steps)


def variety(group: Group) -> tuple[int, int]:
    """Count the different routes that a group's successes took, and their different lists of commands."""
    successes = [episode for episode in group.episodes if episode.success]
    return len({commands_of(erase_loops(episode)) for episode in successes}), len(set(map(commands_of, successes)))
