import pytest

from support import tjpo


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="package")
def runs(tmp_path_factory):
    """A folder with short Sokoban runs: tjpo-0, tjpo-1 and gigpo-0."""
    folder = tmp_path_factory.mktemp("runs")
    small = (
        "--env-kwargs num_levels=8 --tiny-layers 1 --warm-start-steps 9 --warm-start-tasks 8 --iterations 3 --groups 4"
    )
    for name, flags in {"tjpo-0": "", "tjpo-1": "--seed 1", "gigpo-0": "--diversity-weight 0"}.items():
        assert tjpo(f"train sokoban-tiny {small} --device cpu {flags} --out {folder / name}") == 0
    return folder
