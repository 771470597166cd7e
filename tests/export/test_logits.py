import onnx
import pytest

import mobe_export
from tests import tiny
from tests.parity import assert_matches, open_session

every_variant = pytest.mark.parametrize("variant", tiny.VARIANTS)


@every_variant
def test_unfactored_export_equals_transformers(variant, tmp_path):
    source, out = tiny.save(tmp_path / "source", variant), tmp_path / "model.onnx"
    mobe_export.convert(source, out, reduction=0, precision="fp32")

    onnx.checker.check_model(out)
    for library in (True, False):
        assert_matches(open_session(out, library), tiny.reference(source))


@every_variant
def test_compressed_export_equals_its_expanded_checkpoint(variant, tmp_path, short_text):
    source, out = tiny.save(tmp_path / "source", variant), tmp_path / "model.onnx"
    mobe_export.compress(source, tmp_path / "mobe", effort="fast", calibration=short_text)
    mobe_export.export(tmp_path / "mobe", out, precision="fp32")
    mobe_export.expand(tmp_path / "mobe", tmp_path / "plain")

    for library in (True, False):
        assert_matches(open_session(out, library), tiny.reference(tmp_path / "plain"))
