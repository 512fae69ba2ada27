import pytest

from skuncertain._step_wrapper import StepWrapper

from . import spies


@pytest.fixture
def fits():
    spies.FITS.clear()
    return spies.FITS


@pytest.fixture
def given(monkeypatch):
    """The rows that each kind of wrapper last fitted its step on."""
    rows = {}

    def watch(cls):
        original = cls._fit_step

        def _fit_step(self, outputs):
            rows[type(self)] = spies.ids(outputs.data.X)
            original(self, outputs)

        monkeypatch.setattr(cls, "_fit_step", _fit_step)

    for cls in StepWrapper.__subclasses__():
        watch(cls)
    return rows
