"""The examples, and every Python and TOML block in the docs, as a user would run them."""

import re
from pathlib import Path

import pytest
from support import run_script

from ebbtide.api.config import HeadConfig

ROOT = Path(__file__).parent.parent


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
        for number, code in enumerate(
            re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_block(tmp_path, code):
    run_script(tmp_path, code)


@pytest.mark.parametrize("code", blocks("toml"))
def test_toml_block(tmp_path, code):
    (tmp_path / "head.toml").write_text(code)
    assert HeadConfig.load(tmp_path / "head.toml").manager


def test_monte_carlo(tmp_path):
    out = run_script(tmp_path, (ROOT / "examples/monte_carlo.py").read_text())
    assert "Value: 9.12" in out and "ran twice: 0" in out
    assert out.count("the maximum is 2") == 2 and out.count(" booting ") == out.count(" gone ")


def test_parameter_server(tmp_path):
    out = run_script(tmp_path, (ROOT / "examples/parameter_server.py").read_text())
    assert "moved: 1. Calls interrupted: 0" in out and "y = 3.0 x -1.0, after 4500 of 4500" in out


def test_tune_classifier(tmp_path):
    out = run_script(tmp_path, (ROOT / "examples/tune_classifier.py").read_text())
    assert float(out.split()[1]) > 0.93 and not out.splitlines()[1].startswith("0 of")
