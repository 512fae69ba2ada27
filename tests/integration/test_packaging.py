"""Each way to install gives a package that works outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAIN_JOB = """
import pathlib, sys
from importlib.machinery import PathFinder

find = PathFinder.find_spec
extras = ("pandas", "matplotlib")
PathFinder.find_spec = lambda name, *args: None if name in extras else find(name, *args)
from sklearn.datasets import load_digits
import skuncertain
from skuncertain.metrics import neg_ece_scorer

package = pathlib.Path(skuncertain.__file__).parent
assert package.parent.name == "site" and (package / "py.typed").exists()
X, y = load_digits(return_X_y=True)
sampler = skuncertain.MCDropoutClassifier(skuncertain.MLPNet(max_epochs=10))
model = skuncertain.TemperatureCalibratedClassifier(sampler, random_state=0)
model.fit(X[::2], y[::2])
assert neg_ece_scorer(model, X[1::2], y[1::2]) > -0.1
assert model.predict_uncertainty(X).max() > 0
"""


def run(*command, **options):
    subprocess.run(command, check=True, **options)


def wheel_from_sdist(source):
    run(sys.executable, "-m", "build", "--no-isolation", source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("prepare", [wheel_from_sdist, git_url])
def test_install(prepare, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "*.egg-info", "*build", "dist"),
    )
    install = ["install", "--no-deps", "--no-build-isolation", "--target", site]
    run(sys.executable, "-m", "pip", *install, prepare(source))
    run(
        sys.executable,
        "-c",
        MAIN_JOB,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
    )
