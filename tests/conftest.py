import shutil
from dataclasses import replace

import pytest

import mobe_export
from mobe_converters.calibration.documents import CORPUS
from mobe_converters.options import EFFORTS
from tests import tiny


@pytest.fixture(scope="session")
def short_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text((CORPUS / "prose.jsonl").read_text("utf-8")[:3000], "utf-8")
    return path


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    """Shared, so never changed: `source` is a copy to damage."""
    return tiny.save(tmp_path_factory.mktemp("granite"))


@pytest.fixture
def source(granite, tmp_path):
    return shutil.copytree(granite, tmp_path / "source")


@pytest.fixture(scope="session")
def compressed(granite, short_text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed") / "mobe"
    mobe_export.compress(granite, folder, effort="fast", calibration=short_text)
    return folder


@pytest.fixture(scope="session")
def exported(granite, tmp_path_factory):
    """The unfactored fp32 export of `granite`."""
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    mobe_export.export(granite, path, precision="fp32")
    return path


@pytest.fixture
def few_tokens(monkeypatch):
    """Shortens the built-in text. `short_text` is shorter still, so its result stays the same."""
    for name in ("fast", "standard"):
        monkeypatch.setitem(EFFORTS, name, replace(EFFORTS[name], tokens=4096))
