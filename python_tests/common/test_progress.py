"""What a program that calls the library can do with its messages."""

import logging
import shutil

import pytest

import fsl_fast


@pytest.fixture
def evaluate(small_run, stripes, tmp_path):
    """A job that has a bar, and a warning of a copy."""
    data = shutil.copytree(stripes / "test", tmp_path / "100% [red]")
    shutil.copy(data / "test0" / "0.png", data / "test0" / "copy.png")
    return lambda: fsl_fast.evaluate(small_run, data, query=2, episodes=2)


def test_messages_are_shown_once_and_can_be_captured(evaluate, caplog, capsys):
    logging.getLogger("fsl_fast").addHandler(caplog.handler)
    try:
        evaluate()
    finally:
        logging.getLogger("fsl_fast").removeHandler(caplog.handler)
    (warning,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert warning.getMessage().startswith("100% [red]: dropped 1 copies")
    shown = capsys.readouterr().err
    assert (shown.count("100% [red]: dropped 1 copies"), "2/2" in shown) == (1, True)


def test_a_level_silences_messages_and_bars(evaluate, caplog, capsys):
    with caplog.at_level(logging.ERROR, "fsl_fast"):
        evaluate()
    assert capsys.readouterr() == ("", "")
