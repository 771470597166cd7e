"""int4 and --max-size, end to end."""

import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import mobe_export
from mobe_converters.checkpoints.sources import open_folder
from mobe_converters.onnx_export.functions import ExpertsKind, Form, Layout, experts_function
from mobe_converters.planning import sizes
from mobe_converters.planning.planner import Planner
from tests import tiny
from tests.parity import open_session, run_in_pieces
from tests.progress import Killed, Recorder


@pytest.fixture
def options(short_text):
    return {"effort": "fast", "calibration": short_text}


def file_bytes(path):
    return path.stat().st_size + path.with_name(path.name + ".data").stat().st_size


def widths(path):
    """Each packed matrix's bits, and its number of weights."""
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    packed = [t.dims for t in tensors if t.data_type == onnx.TensorProto.UINT8 and len(t.dims) > 4]
    return [(dims[-3], math.prod(dims[:-3]) * 1024) for dims in packed]


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_int4_is_the_default_and_stays_near_its_checkpoint(variant, options, tmp_path):
    source, out = tiny.save(tmp_path / "source", variant), tmp_path / "model.onnx"
    report = mobe_export.convert(source, out, keep_checkpoint=tmp_path / "kept", **options)
    found = widths(out)
    assert report.precision == "int4" and min(bits for bits, _ in found) == 4
    assert sum(bits * size for bits, size in found) / sum(size for _, size in found) < 5

    mobe_export.expand(tmp_path / "kept", tmp_path / "plain")
    ids = np.array(
        [tiny.tokenizer().encode("The river rose in the night, and by morning it fell.")]
    )
    expected = tiny.reference(tmp_path / "plain")(torch.from_numpy(ids)).logits.numpy()
    kernels, bodies = (
        run_in_pieces(open_session(out, library), ids, np.ones_like(ids), [40, 11, 1])
        for library in (True, False)
    )

    def error(actual, wanted):
        return np.median(np.abs(actual - wanted).max(-1) / np.ptp(wanted, axis=-1))

    assert error(kernels, bodies) < 0.02 and error(kernels, expected) < 0.1


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_max_size_is_never_passed_and_more_bytes_give_less_error(variant, options, tmp_path):
    source, out = tiny.save(tmp_path / "source", variant), tmp_path / "model.onnx"
    planner = Planner(open_folder(source))
    least, most = planner.least_bytes(), planner.at_precision(0, "int8").prediction.bytes
    reports = []
    for size in (least, (3 * least + most) // 4, most):
        reports.append(mobe_export.convert(source, out, max_size=size, force=True, **options))
        assert file_bytes(out) == reports[-1].output_bytes <= size
    assert {bits for bits, _ in widths(out)} == {8}
    # Padding to tiles eats what factoring saves of the smallest experts.
    assert reports[2].reduction == 0 and (reports[0].reduction > 0 or "wide" not in variant)
    assert reports[0].quality.kl > 2 * reports[1].quality.kl > 4 * reports[2].quality.kl


@pytest.mark.parametrize("activation", ["", "silu"])
def test_the_largest_function_body_fits_a_layers_allowance(activation):
    layouts = [
        Layout(form, "int5", "int6", activation)
        for form in (*[Form.POOL_FIRST] * 2, Form.POOL_LAST)
    ]
    nodes = 7_000
    body = experts_function(ExpertsKind(tuple(layouts), biased=True, clamped=True))
    assert ir.to_proto(body).ByteSize() + nodes < sizes._GRAPH_BYTES_PER_LAYER


def test_a_reduction_beside_a_size_is_kept(granite, options, tmp_path):
    out = tmp_path / "model.onnx"
    report = mobe_export.convert(granite, out, reduction=0.2, max_size="500kB", **options)
    assert report.reduction == pytest.approx(0.2, abs=0.005) and file_bytes(out) <= 500_000


@pytest.mark.parametrize("storage", [{}, {"max_size": "450kB"}])
def test_export_gathers_statistics_again_and_they_help(storage, compressed, options, tmp_path):
    calibrated = mobe_export.export(compressed, tmp_path / "a.onnx", **options, **storage)
    blind = mobe_export.export(compressed, tmp_path / "b.onnx", calibration="none", **storage)
    assert calibrated.quality.kl < 0.8 * blind.quality.kl
    assert calibrated.parameters == open_folder(compressed).parameters


def test_convert_says_before_it_fits_when_a_size_limit_would_do_better(granite, options, tmp_path):
    def advice(**settings):
        progress = Recorder(stop_in=("Fitting", "Rounding"))
        with pytest.raises(Killed):
            mobe_export.convert(
                granite, tmp_path / "m.onnx", progress=progress, **options, **settings
            )
        return [note.split(",")[0] for note in progress.notes if "should do better" in note]

    (flag,) = advice(precision="int8")
    assert not advice(max_size=flag.removeprefix("--max-size "))


@pytest.mark.parametrize("stop", ["Layer  1", "Exporting"])
def test_a_stopped_conversion_resumes_to_the_same_bytes(stop, granite, options, tmp_path):
    mobe_export.convert(granite, tmp_path / "whole.onnx", **options)
    with pytest.raises(Killed):
        mobe_export.convert(granite, tmp_path / "m.onnx", progress=Recorder(stop), **options)
    progress = Recorder()
    mobe_export.convert(granite, tmp_path / "m.onnx", progress=progress, **options)
    assert progress.resumed["Fitting"] and not any("Layer  0" in note for note in progress.notes)
    assert (tmp_path / "m.onnx.data").read_bytes() == (tmp_path / "whole.onnx.data").read_bytes()
