import torch

from mobe_converters.calibration.gather import Traces
from mobe_converters.checkpoints.sources import open_folder
from mobe_converters.layerwise import LayerwiseModel
from mobe_converters.progress import SILENT
from tests import tiny

CPU = torch.device("cpu")


def test_traces_equal_those_of_one_backward_pass_through_transformers(tmp_path):
    source = tiny.save(tmp_path / "source", "qwen3-dense-layer-window-yarn")
    model = tiny.reference(source)
    windows = torch.randint(1, 200, (3, 20), generator=torch.Generator().manual_seed(0))
    traces = Traces(tmp_path)
    with torch.no_grad():
        traces.gather(LayerwiseModel(open_folder(source), CPU, torch.float32), windows, 7, SILENT)

    seen = {}
    for layer in (0, 2):
        model.model.layers[layer].mlp.experts.register_forward_hook(
            lambda _, inputs, output, layer=layer: seen.update({layer: (inputs[0], output)})
        )
    logits = model(inputs_embeds=model.model.embed_tokens(windows).requires_grad_()).logits
    generator = torch.Generator().manual_seed(7)
    draws = torch.stack([torch.rand(20, 1, generator=generator) for _ in windows])
    labels = (logits.softmax(-1).cumsum(-1) < draws).sum(-1)
    loss = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), reduction="sum"
    )

    for layer, (hidden, output) in seen.items():
        trace = traces.trace(layer, CPU)
        (gradient,) = torch.autograd.grad(loss, output, retain_graph=True)
        for actual, expected in ((trace.hidden, hidden), (trace.gradient, gradient)):
            # States rest in bf16, which flips the odd label or choice of expert.
            errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
            assert errors.median() < 0.15
