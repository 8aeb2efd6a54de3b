import logging
import os

import pytest

from kvhal import SetupError, logs


@pytest.fixture(autouse=True)
def logger(monkeypatch):
    logger = logging.getLogger("kvhal")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", False)
    before = logger.level
    logger.setLevel(logging.NOTSET)
    logs._add_file.cache_clear()
    yield logger
    for handler in logger.handlers:
        handler.close()
    logger.setLevel(before)


@pytest.mark.parametrize(
    ("variables", "level"),
    [
        ({}, logging.INFO),
        ({"LMCACHE_LOG_LEVEL": "DEBUG"}, logging.DEBUG),
        ({"UCM_LOG_LEVEL": "warn"}, logging.WARNING),
        ({"UCM_LOG_LEVEL": "loud"}, logging.INFO),
        ({"UCM_LOG_LEVEL": "debug", "KVHAL_LOG_LEVEL": "error"}, logging.ERROR),
    ],
)
def test_a_variable_sets_the_level(logger, monkeypatch, variables, level):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    logs.show_logs("INFO")
    assert logger.level == level


def test_a_later_default_replaces_an_earlier_but_not_the_programs_choice(logger):
    logs.show_logs("WARNING")
    logs.show_logs("INFO")
    assert logger.level == logging.INFO
    logger.setLevel(logging.ERROR)
    logs.show_logs("INFO")
    assert logger.level == logging.ERROR


def test_a_wrong_level_of_kvhals_own_is_refused(monkeypatch):
    monkeypatch.setenv("KVHAL_LOG_LEVEL", "loud")
    with pytest.raises(SetupError, match="KVHAL_LOG_LEVEL is 'LOUD'; use one of"):
        logs.show_logs("INFO")


def test_ucms_folder_gets_each_line_once(logger, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("UCM_LOG_PATH", str(tmp_path / "logs"))
    logger.handlers.clear()  # pytest's
    for _ in range(2):
        logs.show_logs("INFO")
    logger.info("café")
    assert (tmp_path / f"logs/kvhal-{os.getpid()}.log").read_text("utf-8").count("kvhal: café") == 1
    assert capsys.readouterr().err.count("café") == 1


def test_ucms_switch_turns_the_file_off(logger, monkeypatch, tmp_path):
    monkeypatch.setenv("UCM_LOG_PATH", str(tmp_path))
    monkeypatch.setenv("UCM_LOG_TO_FILE", "false")
    logs.show_logs("INFO")
    logger.info("a line")
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_does_not_stop_the_start(logger, monkeypatch, tmp_path, capsys):
    logger.handlers.clear()
    (tmp_path / "file").touch()
    monkeypatch.setenv("UCM_LOG_PATH", str(tmp_path / "file/logs"))
    logs.show_logs("INFO")
    assert "UCM_LOG_PATH has no effect" in capsys.readouterr().err
