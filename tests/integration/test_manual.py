"""The parts of the manual that are not doctests."""

import re
import tempfile
import zlib
from types import SimpleNamespace

import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV
from torch import nn

from ..manual import blocks


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    names = {}
    exec("\n".join(blocks("tutorial", "plot::")), names)
    printed = capsys.readouterr().out.strip()
    shown = "\n".join(blocks("tutorial", "code-block:: text"))

    # Training rounds differently on other processors, so figures may move a little.
    figure = r"\d+\.\d+"
    assert re.sub(figure, "", printed) == re.sub(figure, "", shown)
    found, expected = ([*map(float, re.findall(figure, t))] for t in (printed, shown))
    assert found == pytest.approx(expected, rel=0.4, abs=0.03)
    report = (names["folder"] / "report.html").read_text(encoding="utf-8")
    assert "Week 2" in report
    assert 'class="open">too few rows to tell</td>' in report


def test_the_monitor_raises_the_alarms_of_its_caption():
    names = {}
    exec(*blocks("monitoring", "plot::"), names)
    first = {}
    for alarm in names["monitor"].alarms_:
        first.setdefault((alarm.kind, alarm.subject), alarm.period)
    assert first == {
        ("column", "age"): "Week 5",
        ("error", None): "Week 9",
        ("promise", "max_error=0.1"): "Week 9",
    }


def tokenizer(texts):
    """One token for each word, and no padding."""
    if isinstance(texts, str):
        ids = [zlib.crc32(word.strip(".").encode()) % 997 for word in texts.split()]
        return {"input_ids": ids}
    return {"input_ids": [tokenizer(text)["input_ids"] for text in texts]}


class TinyLanguageModel(nn.Module):
    """It expects "good" after praise, and "bad" after blame."""

    def __init__(self):
        super().__init__()
        self.scores = nn.Embedding.from_pretrained(torch.zeros(997, 997))
        for words in ["good superb lovely", "bad awful dull"]:
            answer, *cues = tokenizer(words)["input_ids"]
            self.scores.weight[cues, answer] = 2

    def forward(self, input_ids):
        return SimpleNamespace(logits=self.scores(input_ids).cumsum(1))


def test_the_language_model_recipe_on_a_stand_in():
    names = {"tokenizer": tokenizer, "language_model": TinyLanguageModel()}
    title = "A language model as a classifier"
    exec(blocks("recipes", "code-block:: python", title)[1], names)
    texts, labels, model = names["texts"], names["labels"], names["model"]

    odds = [torch.e ** (2 if label == "good" else -2) for label in labels]
    proba = names["net"].predict_proba(texts)
    assert_allclose(proba[:, 1] / proba[:, 0], odds, rtol=1e-5)
    assert names["proba"].argmax(axis=1).tolist() == [1, 0]

    grid = {"structure": ["intercept", "vector"]}
    search = GridSearchCV(model, grid, cv=2, error_score="raise").fit(texts, labels)
    assert search.best_score_ == 1
