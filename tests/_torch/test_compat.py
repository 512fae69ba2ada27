"""Other libraries' private names stay in two files, and old import paths load."""

import pickle
import re
from pathlib import Path

import pytest
from skorch.callbacks import Callback

import skuncertain
from skuncertain._torch.training import datasets, label_encoding

ROOT = Path(skuncertain.__file__).parent
PRIVATE = re.compile(r"""(?:[\w)\]]\.|["'])(_[a-z]\w*|shape_env)\b""")
DEFINED = re.compile(r"(?:def |self\.|^ *|\.(?=\w+ = ))(_[a-z]\w*)", re.MULTILINE)
PYTHONS = {"_fields", "_replace", "_getframe", "_abc_impl"}
OURS = {"_options", "_skuncertain_flags", "_parcel", "_chance", "_row_counts"}
DOCUMENTED = {"_assert"}  # torch documents it, for all its underscore


def foreign_names(path):
    text = re.sub(r"^ *from \..*", "", path.read_text(), flags=re.MULTILINE)
    return set(PRIVATE.findall(text)) - PYTHONS - OURS - DOCUMENTED


def test_private_names_are_only_in_compat():
    compat = ROOT / "_torch/compat.py"
    # `_saved.py` names what earlier releases of our own held.
    paths = set(ROOT.glob("**/*.py")) - {
        compat,
        ROOT / "_compat.py",
        ROOT / "_saved.py",
    }
    defined = {name for path in paths for name in DEFINED.findall(path.read_text())}
    assert {"_schema", "_buffers", "_python_dispatch"} <= foreign_names(
        compat
    ) - defined
    found = {(path.name, n) for path in paths for n in foreign_names(path) - defined}
    assert not found


def test_few_files_are_loose():
    assert len(list(ROOT.glob("_torch/*.py"))) <= 8


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        ("numbering", "_FixedSplit", label_encoding._FixedSplit),
        ("numbering", "_Relabelled", label_encoding._Relabelled),
        ("streaming", "_Collator", datasets._Collator),
        ("streaming", "_Labelled", datasets.LabelledDataset),
        ("validation_rows", "_Witness", Callback),
        ("training.validation_rows", "ValidationRecorder", Callback),
    ],
)
def test_a_released_checkpoint_finds_its_classes(module, name, expected):
    pickled = f"cskuncertain._torch.{module}\n{name}\n.".encode()
    assert pickle.loads(pickled) is expected
