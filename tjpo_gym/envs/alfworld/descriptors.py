"""ALFWorld's descriptors."""

from collections.abc import Iterator

from tjpo_gym.descriptors import Frequencies
from tjpo_gym.records import Episode


class ActionTypes(Frequencies):
    """How often each verb is used."""

    labels = (
        *("go to", "open", "close", "take", "put", "clean", "heat", "cool", "use", "slice"),
        *("examine", "look", "inventory", "help", "other"),
    )
    _axes = {label.split()[0]: axis for axis, label in enumerate(labels)} | {"move": labels.index("put")}

    def events(self, episode: Episode, time: int) -> Iterator[int]:
        if time:
            yield self._axes.get(_words(episode, time)[0], self._axes["other"])


class Locations(Frequencies):
    """How often each type of receptacle is the destination of `go to`."""

    labels = (
        *("armchair", "bathtubbasin", "bed", "cabinet", "cart", "coffeemachine", "coffeetable", "countertop", "desk"),
        *("diningtable", "drawer", "dresser", "fridge", "garbagecan", "handtowelholder", "laundryhamper", "microwave"),
        *("ottoman", "safe", "shelf", "sidetable", "sinkbasin", "sofa", "stoveburner", "toaster", "toilet"),
        *("toiletpaperhanger", "towelholder", "tvstand", "other"),
    )
    _axes = {label: axis for axis, label in enumerate(labels)}  # noqa: RUF012

    def events(self, episode: Episode, time: int) -> Iterator[int]:
        match _words(episode, time) if time else None:
            case ["go", "to", kind, *_]:
                yield self._axes.get(kind, self._axes["other"])


def _words(episode: Episode, time: int) -> list[str]:
    return episode.steps[time - 1].command.split() or [""]
