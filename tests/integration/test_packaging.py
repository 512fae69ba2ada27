"""Each way to install gives a package that works outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import joblib
import pytest

from skuncertain import MCDropoutClassifier, MLPNet, TemperatureCalibratedClassifier
from tests import toys

ROOT = Path(__file__).parents[2]
MAIN_JOB = """
import pathlib, sys
from importlib.machinery import PathFinder

find = PathFinder.find_spec
extras = ("pandas", "matplotlib")
PathFinder.find_spec = lambda name, *args: None if name in extras else find(name, *args)
import joblib

saved, rows, expected = joblib.load("saved.joblib")  # with nothing of ours imported
assert abs(saved.predict_proba(rows) - expected).max() < 1e-6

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


def install(prepare, folder):
    source, site = folder / "source", folder / "site"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "*.egg-info", "*build", "dist"),
    )
    options = ["--no-deps", "--no-build-isolation", "--no-compile", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, prepare(source))
    return site


def contents(site):
    """Return the installed files, but for pip's notes on where they came from."""
    return {
        path.relative_to(site): path.read_bytes()
        for path in site.rglob("*")
        if path.is_file() and path.name not in ("direct_url.json", "RECORD")
    }


@pytest.mark.slow
def test_install(tmp_path):
    site = install(wheel_from_sdist, tmp_path / "wheel")
    # The same files need not be run twice.
    assert contents(install(git_url, tmp_path / "git")) == contents(site)
    X, y = toys.blobs()
    sampler = MCDropoutClassifier(MLPNet(max_epochs=5))
    model = TemperatureCalibratedClassifier(sampler, random_state=0).fit(X, y)
    joblib.dump((model, X, model.predict_proba(X)), tmp_path / "saved.joblib")
    run(
        sys.executable,
        "-c",
        MAIN_JOB,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
    )
