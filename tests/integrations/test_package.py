"""Install the package as a user would, in a clean virtualenv outside the checkout, and run the README's example."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_and_run_the_readme(source, tmp_path):
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (requirement,) = tmp_path.glob("keyedbatch-*.whl")
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-compile",
        f"torch=={torch.__version__.split('+')[0]}",
        requirement,
        cwd=tmp_path,
    )
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    *printed, location = run(python, "-c", f"{example}\nprint(kb.__file__)", cwd=tmp_path).splitlines()
    assert printed[0].startswith("BatchedDict[")
    assert Path(location).is_relative_to(tmp_path) and Path(location).with_name("py.typed").exists()
