import weakref

import pytest
import torch
from torch.nn import functional

from mobe_converters.checkpoints.metadata import read_metadata
from mobe_converters.checkpoints.sources import open_folder
from mobe_converters.conversion import Conversion
from mobe_converters.options import CompressOptions, Storage, TuningOptions
from mobe_converters.progress import SILENT
from mobe_converters.team import Team
from mobe_converters.tuning import network as networks
from mobe_converters.tuning.adjustments import Adjustments
from mobe_converters.tuning.experts import Experts
from mobe_converters.tuning.lessons import Lessons
from mobe_converters.tuning.losses import LOSS_GRADIENTS, kl, mse_ce
from mobe_converters.tuning.merged import MergedCheckpoint, MergedRounded
from mobe_converters.tuning.network import Network
from mobe_converters.tuning.text import Text
from mobe_converters.tuning.writing import FREE, write_text, writer
from tests import tiny

ALONE = Team(torch.device("cpu"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_experts_hand_written_gradients_equal_finite_differences():
    experts = Experts(lambda inner: functional.silu(inner[:, :3]) * inner[:, 3:])
    experts.gate_up_proj_bias, experts.down_proj_bias = torch.randn(5, 10).double().split([6, 4], 1)
    experts.gate_up_proj, experts.down_proj = (
        torch.randn(5, 6, 4).double(),
        torch.randn(5, 4, 3).double(),
    )
    chosen = torch.rand(7, 4).topk(2).indices  # the last expert gets no token

    def run(hidden, routing, *gains):
        experts.gate_up_gain, experts.down_gain = gains
        return experts(hidden, chosen, routing)

    shapes = (7, 4), (7, 2), (5, 6), (5, 4)
    assert torch.autograd.gradcheck(run, [torch.rand(s).double().requires_grad_() for s in shapes])


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_the_network_gives_the_logits_of_transformers(variant, tmp_path, monkeypatch):
    monkeypatch.setattr(networks, "_HEAD_ROWS", 100)
    folder, tokens = tiny.save(tmp_path, variant), torch.randint(261, (3, 20))
    network = Network(open_folder(folder), ALONE, torch.float32, "whole")
    expected = tiny.reference(folder)(tokens).logits
    torch.testing.assert_close(network.logits(network.states(tokens)), expected, atol=1e-4, rtol=0)


def test_written_tokens_follow_their_opening_and_the_models_distribution(granite, tmp_path):
    checkpoint, openings = open_folder(granite), torch.tensor([[9, 77, FREE]]).repeat(8000, 1)
    head = Network(checkpoint, ALONE, torch.float32, "whole").logits
    with writer(checkpoint, read_metadata(checkpoint), tmp_path / "writer") as decoder:
        windows, _ = write_text(decoder, head, openings, 0, SILENT)
    assert (windows[:, :2] == torch.tensor([9, 77])).all()
    expected = tiny.reference(granite)(windows[:1, :2]).logits[0, 1].softmax(-1)
    assert (windows[:, 2].bincount(minlength=261) / 8000 - expected).abs().sum() / 2 < 0.09


def test_lessons_hold_the_teachers_logits_and_validation_its_exact_ones(granite, tmp_path):
    checkpoint = open_folder(granite)
    text = Text(checkpoint, TuningOptions(tokens=1024))
    lessons = Lessons(text, Network(checkpoint, ALONE, torch.float32, "whole"), tmp_path)
    lessons.prepare(ALONE, SILENT)
    windows = range(len(text.windows))
    expected = tiny.reference(granite)(lessons.tokens(windows)).logits
    errors = (torch.stack([*map(lessons.logits, windows)]) - expected).norm(dim=-1)
    errors /= expected.norm(dim=-1)
    assert errors[text.validation].max() < 0.005 and errors[text.training].median() < 0.05


def test_the_blockwise_mode_holds_one_layers_weights(monkeypatch, tmp_path):
    live, most, read = [], [], networks._read

    def watched(*arguments):
        tensors = read(*arguments)
        live.extend(weakref.ref(t) for name, t in tensors.items() if name.endswith("gate_up_proj"))
        most.append(sum(each() is not None for each in live))
        return tensors

    monkeypatch.setattr(networks, "_read", watched)
    checkpoint = open_folder(tiny.save(tmp_path, num_hidden_layers=5))
    network, gain = Network(checkpoint, ALONE, torch.float32, "blockwise"), torch.ones(())
    gain.requires_grad_()
    network.adjust = lambda _, given: {k: t * gain if t.ndim == 1 else t for k, t in given.items()}
    network.states(torch.arange(30)[None]).square().sum().backward()
    assert len(live) == 10 and max(most) == 1 and gain.grad


@pytest.mark.parametrize("variant", ["granite-wide-biased", "qwen3-dense-layer-window-yarn"])
@pytest.mark.parametrize("form", [{}, {"form": "mix"}, {"share_bases": "global"}])
def test_merged_weights_compute_what_was_trained(variant, form, tmp_path):
    source = open_folder(tiny.save(tmp_path / "source", variant))
    options = CompressOptions(0.25, "fast", "none", **form)
    made = Conversion(source, options, Storage("int4"), ALONE, keeps_checkpoint=True).run(
        tmp_path, SILENT
    )
    rounded, exact = made.checkpoint, open_folder(made.folder)
    tokens = torch.randint(261, (2, 12))
    for student, merge in ((rounded, MergedRounded), (exact, MergedCheckpoint)):
        trained = Network(student, ALONE, torch.float32, "whole")
        before = trained.states(tokens)
        trained.adjust = Adjustments(student, ALONE.device)
        for parameter in trained.adjust.parameters.values():
            parameter.requires_grad_(False).normal_(std=0.2)
        merged = Network(merge(student, trained.adjust), ALONE, torch.float32, "whole")
        after = trained.states(tokens)
        errors = (merged.states(tokens) - after).norm(dim=-1) / (before - after).norm(dim=-1)
        # Scales are rounded to fp16, which can flip the odd token's routing.
        assert errors.quantile(0.9) < 0.005


def test_the_mixed_loss_has_its_stated_shares():
    student, teacher, tokens = torch.randn(6, 9), torch.randn(6, 9), torch.randint(9, (6,))
    surprise = -functional.log_softmax(student, -1)[range(5), tokens[1:]].mean()
    expected = 0.7 * (student - teacher).square().mean() + 0.3 * surprise
    torch.testing.assert_close(mse_ce(student, teacher, tokens), expected)


@pytest.mark.parametrize("name", LOSS_GRADIENTS)
def test_gradient_of_each_loss_equals_autograds(name):
    student, teacher, tokens = torch.randn(6, 9), torch.randn(6, 9), torch.randint(9, (6,))
    given = LOSS_GRADIENTS[name](student, teacher, tokens)
    student.requires_grad_()
    (kl(student, teacher) if name == "kl" else mse_ce(student, teacher, tokens)).backward()
    torch.testing.assert_close(given, student.grad)


@pytest.mark.parametrize("characters", [40, 300, 3000])
@pytest.mark.parametrize("options", [{}, {"epochs": 3}, {"tokens": 1024}, {"tokens": 9984}])
def test_validation_text_is_never_trained_on(characters, options, granite, short_text, tmp_path):
    (tmp_path / "data.txt").write_text(short_text.read_text("utf-8")[:characters], "utf-8")
    text = Text(open_folder(granite), TuningOptions(tmp_path / "data.txt", **options))
    assert text.validation and text.order and not set(text.validation) & set(text.order)
    length = text.windows.shape[1]
    if "tokens" in options:
        assert 0 <= options["tokens"] - len(text.order) * length < length
    else:
        assert sorted(text.order) == sorted([*text.training] * options.get("epochs", 1))
