import pytest

import pcode
from pcode.experiments.sweep.file import read_sweep
from pcode.parameters.reading import with_config


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_examples_are_found_from_any_folder_with_a_notice(tmp_path, caplog):
    (tmp_path / "mine.yaml").write_text("extends: configs/quickstart.yaml")
    for name in ("configs/quickstart.yaml", "configs/tune.yaml", "mine.yaml"):
        assert read_sweep(name).base["data"] == "digits"
    assert with_config({"config": "configs/ngcf.yaml"})["arch"] == "ngcf"
    assert caplog.text.count("pcode's own is used") == 4


def test_a_file_of_the_user_wins(tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/quickstart.yaml").write_text("base: {data: mine}")
    assert read_sweep("configs/quickstart.yaml").base["data"] == "mine"


@pytest.mark.parametrize("name", ["quickstart.yaml", "other/configs/quickstart.yaml", "configs/none.yaml"])
def test_no_other_path_leads_to_an_example(name):
    with pytest.raises(pcode.InputError, match=f"Cannot read {name}"):
        read_sweep(name)
