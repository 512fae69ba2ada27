import json
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.preprocessing import (
    Normalizer,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
    TargetEncoder,
)

from skuncertain import (
    DeepEnsembleClassifier,
    MatrixCalibratedClassifier,
    MCDropoutClassifier,
    MLPNet,
    NoveltyAwareClassifier,
    PriorShiftClassifier,
    SelectiveClassifier,
    export,
)
from tests import toys
from tests.architectures import ARCHITECTURES, sequences
from tests.export.checks import assert_agrees, convert, open_onnx, run_onnx

X, y = toys.blobs(400)
NEW = np.vstack([toys.blobs(90, seed=1)[0], 30 * X[:10]])


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Every wrapper, with a pipeline outside them and one for each member."""
    model = make_pipeline(PCA(4), MCDropoutClassifier(toys.net(), n_passes=5))
    model = MatrixCalibratedClassifier(DeepEnsembleClassifier(model, n_estimators=2))
    model = PriorShiftClassifier(model, priors={"a": 0.7, "b": 0.3, "c": 0})
    model = NoveltyAwareClassifier(model, false_alarm_rate=0.05)
    model = SelectiveClassifier(model, costs={("a", "b"): 5}, random_state=0)
    model = make_pipeline(StandardScaler(), model)
    model.fit(X, np.array(["a", "b", "c"])[y])
    path = tmp_path_factory.mktemp("stack") / "model.onnx"
    export.to_onnx(model, X[:5], path, measure="review")
    return model, path


@pytest.mark.slow
def test_the_whole_stack(stack):
    model, path = stack
    for rows in (NEW[:1], NEW):
        assert_agrees(results := run_onnx(path, rows), model, rows, "review")
    assert 0 < results["accepted"].mean() < results["familiar"].mean() < 1
    metadata = open_onnx(path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["a", "b", "c"]
    assert list(path.parent.iterdir()) == [path]
    assert b"site-packages" not in path.read_bytes()


def test_a_row_that_the_model_would_refuse_gets_no_answer(stack):
    results = run_onnx(stack[1], np.array([[0, np.nan, 0, 0], X[0]], "float32"))
    assert_array_equal(np.isnan(results["probabilities"]).all(axis=1), [True, False])
    assert np.isnan([results["uncertainty"][0], results["novelty"][0]]).all()
    assert results["prediction"][0] == 3
    assert not results["accepted"][0]
    assert not results["familiar"][0]


WITHOUT_US = """
import sys
sys.modules.update(dict.fromkeys(["torch", "skuncertain", "skorch", "sklearn", "onnx"]))
import numpy as np, onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
(proba,) = session.run(["probabilities"], {"X": np.load("X.npy")})
np.save("proba.npy", proba)
"""


@pytest.mark.slow
def test_the_file_needs_only_onnx_runtime(stack, tmp_path):
    model, path = stack
    np.save(tmp_path / "X.npy", NEW)
    subprocess.run([sys.executable, "-c", WITHOUT_US, path], check=True, cwd=tmp_path)
    assert_allclose(
        np.load(tmp_path / "proba.npy"), model.predict_proba(NEW), atol=1e-5
    )


@pytest.mark.slow
def test_attention_and_a_dict(tmp_path, capfd):
    module = toys.Forward(
        lambda m, x: m.inner(x), inner=ARCHITECTURES["masked dot product"]()
    )
    rows = {"X": sequences(9).numpy()}
    model = MCDropoutClassifier(toys.frozen(module), n_passes=3).fit(rows)
    export.to_onnx(model, {"X": rows["X"][:2]}, path := tmp_path / "model.onnx")
    assert capfd.readouterr() == ("", "")
    assert_agrees(run_onnx(path, rows), model, rows)


@pytest.mark.parametrize("imputes", [True, False])
@pytest.mark.slow
def test_adult(load, tmp_path, imputes):
    adult = load("adult")
    rows, labels = adult.iloc[:3000, :-1].copy(), adult.iloc[:3000, -1]
    rows["hours"] = rows.pop(rows.columns[-2]).where(rows.index % 7 > 0)
    assert rows.select_dtypes(exclude="number").isna().any().sum() > 1
    encoder = OneHotEncoder(handle_unknown="ignore")
    if imputes:
        encoder = make_pipeline(SimpleImputer(strategy="most_frequent"), encoder)
    prepare = make_column_transformer(
        (encoder, make_column_selector(dtype_exclude="number")),
        ("drop", [rows.columns[2]]),
        remainder=make_pipeline(SimpleImputer(), StandardScaler()),
    )
    sampler = MCDropoutClassifier(MLPNet(module__hidden=16, max_epochs=3), n_passes=5)
    model = make_pipeline(prepare, SelectiveClassifier(sampler, random_state=0))
    model.fit(rows[:1000], labels[:1000])
    # These rows have no gap, so the export must foresee them.
    export.to_onnx(model, rows.dropna()[:5], path := tmp_path / "adult.onnx")

    assert [i.name for i in open_onnx(path).get_inputs()] == list(rows)
    new = rows[1000:]
    assert_agrees(run_onnx(path, new), model, new)
    words = dict.fromkeys(new.select_dtypes(exclude="number"), "")
    assert_agrees(run_onnx(path, new.fillna(words)), model, new)


@pytest.mark.parametrize("word", ["", "nan"])
def test_a_category_that_is_spelt_as_a_missing_value_is_refused(word, tmp_path):
    X = pd.DataFrame({"w": np.array(["a", "a", word, np.nan] * 20, object)})
    steps = SimpleImputer(strategy="most_frequent"), OneHotEncoder(sparse_output=False)
    model = make_pipeline(*steps, MLPNet(max_epochs=1)).fit(X, np.arange(80) % 2)
    with pytest.raises((TypeError, ValueError), match="cannot tell from a missing"):
        export.to_onnx(model, X[:2], tmp_path / "model.onnx")


TABLE = pd.DataFrame(
    {
        "word": ["a", "None", np.nan, "b", "a", "?", "a", "None"],
        "count": [1, 2, 2, 7, 1, 1, 2**40, 2],
        "size": [0.5, np.nan, 1.5, 0.5, 1e9 + 0.5, 2.5, np.nan, 0.1],
        "flag": [True, False] * 4,
    }
)
UNSEEN = TABLE.assign(word=["z", *TABLE["word"][1:]], count=TABLE["count"] + 1)
NUMBERS = ["count", "size"]


def on(*branches, **options):
    return make_column_transformer(*branches, sparse_threshold=0, **options)


@pytest.mark.filterwarnings("ignore:Found unknown categories")
@pytest.mark.parametrize(
    "step",
    [
        OneHotEncoder(handle_unknown="ignore", drop="if_binary", sparse_output=False),
        on(
            (
                OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=2),
                [0, 1],
            )
        ),
        OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
        on((OneHotEncoder(handle_unknown="ignore"), slice("count", "size"))),
        TargetEncoder(),
        make_pipeline(
            on((SimpleImputer(strategy="constant"), ["word"])),
            SimpleImputer(missing_values="?", strategy="most_frequent"),
            OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        ),
        on((SimpleImputer(add_indicator=True), NUMBERS), ("passthrough", [-1])),
        make_pipeline(
            on((SimpleImputer(), NUMBERS)).set_output(transform="pandas"),
            FeatureUnion(
                [("unit", Normalizer()), ("same", "passthrough")],
                transformer_weights={"unit": 2},
            ),
        ),
    ],
    ids=lambda step: type(step).__name__,
)
def test_transformers(step):
    run = convert(step.fit(TABLE, [0, 1, 2, 0, 1, 2, 0, 1]), TABLE[:1])
    for rows in (TABLE, UNSEEN):
        assert_allclose(run(rows), step.transform(rows), rtol=1e-6)


def test_columns_are_found_by_name():
    step = on((StandardScaler(), [1, 2]), ("drop", "word"), remainder="passthrough")
    rows = TABLE[TABLE.columns[::-1]]
    assert_allclose(convert(step.fit(TABLE), rows)(rows), step.transform(TABLE))


def test_polars_and_nullable_columns():
    polars = pl.DataFrame({"word": ["a", None, "b"], "count": [1, None, 3]})
    nullable = pd.DataFrame(polars.to_dict(as_series=False)).convert_dtypes()
    for rows, few in [(polars, polars), (nullable, nullable[:1])]:
        step = on((StandardScaler(), ["count"]))
        if rows is polars:
            step = on((OneHotEncoder(), ["word"]), remainder=SimpleImputer())
        assert_allclose(convert(step.fit(rows), few)(rows), step.transform(rows))


@pytest.mark.parametrize("encoder", [OneHotEncoder(), OrdinalEncoder()])
def test_an_unknown_category_is_an_error_if_the_encoder_says_so(encoder):
    run = convert(on((encoder, ["word"])).fit(TABLE), TABLE)
    with pytest.raises(Exception, match="unknown category in word"):
        run(UNSEEN)
