"""Models that others wrote, with and without faltung. The pretrained ones are downloaded."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import faltung
from bench import steps
from bench.checks import switch_branches_on
from bench.suite import BenchError
from cases import BOUNDS, QUICK_START, ROOT, ShuffledFilter, assert_served, assert_within

pytestmark = pytest.mark.slow

MODELS = [
    "convmixer_768_32",
    "convnext_atto",
    "cspdarknet53",
    "densenet121",
    "dla34",
    "eca_nfnet_l0",
    "edgenext_xx_small",
    "efficientnet_b0",
    "fastvit_t8",
    "ghostnet_100",
    "inception_next_atto",
    "inception_v3",
    "mixnet_s",
    "mobilenetv3_small_100",
    "mobilevit_xxs",
    "regnety_002",
    "resnet18",
    "resnext50_32x4d",
    "tf_efficientnetv2_b0",
    "vit_tiny_patch16_224",
]


def assert_trains_as_pytorch(name, ours, wrap=lambda model: model):
    timm = pytest.importorskip("timm")
    model = timm.create_model(name, num_classes=10).double()
    switch_branches_on(model)
    names = [name for name, _ in model.named_parameters()]
    # Smaller images leave the last BatchNorms so few values that they magnify every rounding.
    side = 224 if name.startswith("vit") else 160
    images, labels = torch.randn(3, 3, side, side).double(), torch.tensor([1, 5, 9])

    twin = copy.deepcopy(model)

    def step(model, forward):
        torch.manual_seed(1)
        loss = F.cross_entropy(forward(images), labels)
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    # In fp64, since in f32 a rounding flips some ReLU or maximum, and two sound runs then differ.
    theirs = step(twin, twin)
    with ours:
        results = step(model, wrap(model))
    # A shift that the next normalisation undoes has no gradient but for rounding.
    noise = 1e-12 * max(gradient.norm() for gradient in theirs[1:])
    for what, result, exact in zip(names, results[1:], theirs[1:], strict=True):
        if exact.norm() > noise:
            assert_within(result, exact, 1e-10, what)
        else:
            assert exact.dim() == 1, f"{what} has no gradient to compare"
            assert result.norm() <= noise, what
    assert_within(results[0], theirs[0], 1e-10, "loss")
    for (what, result), exact in zip(model.named_buffers(), twin.buffers(), strict=True):
        torch.testing.assert_close(result, exact, rtol=1e-10, atol=1e-10, msg=what)


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_gives_the_loss_and_gradients_of_pytorch(name):
    assert_trains_as_pytorch(name, faltung.torch.enabled(search="estimate"))
    assert_served()


@pytest.mark.parametrize("name", ["regnety_002", "resnet18", "tf_efficientnet_b0"])
def test_so_does_a_compiled_one(name):
    torch.compiler.reset()
    compile_whole = functools.partial(torch.compile, fullgraph=True, options=QUICK_START)
    assert_trains_as_pytorch(name, faltung.torch.enabled(search="estimate"), compile_whole)
    assert_served()
    assert any("residual" in row.problem for row in faltung.torch.report().norms)


@pytest.mark.parametrize("name", ["regnety_002", "resnext50_32x4d"])
def test_one_shuffled_filter_in_a_residual_branch_is_noticed(name):
    with pytest.raises(AssertionError, match="weight: relative error"):
        assert_trains_as_pytorch(name, ShuffledFilter())

    model = pytest.importorskip("timm").create_model(name)
    arguments = (model, torch.randn(2, 3, 96, 96), False)
    steps.check(*arguments, faltung.torch.enabled)
    with pytest.raises(BenchError, match="the gradient of"):
        steps.check(*arguments, ShuffledFilter)


def assert_same_outputs(model, inputs):
    with torch.no_grad():
        theirs = model(inputs)
        with faltung.torch.enabled(vendor=False):
            assert_within(model(inputs), theirs, BOUNDS[torch.float32])
    assert_served()
    return theirs


def test_resnet18_sees_the_same_in_a_photograph():
    timm = pytest.importorskip("timm")
    from PIL import Image
    from sklearn.datasets import load_sample_image

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    image = transform(Image.fromarray(load_sample_image("flower.jpg")))
    assert assert_same_outputs(model, image[None]).softmax(1).max() > 0.1


def test_a_checkpoint_whose_weights_are_mapped_unaligned_is_served():
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    assert any(weight.data_ptr() % 4 for weight in model.parameters() if weight.dim() == 4)
    assert_same_outputs(lambda x: model.eval()(x).logits, torch.randn(1, 3, 224, 224))


def test_the_encoder_of_whisper_hears_the_same_in_speech():
    transformers = pytest.importorskip("transformers")
    words = "The quick brown fox jumps over the lazy dog."
    sound = subprocess.run(["espeak-ng", "--stdout", words], capture_output=True, check=True).stdout
    samples = torch.frombuffer(bytearray(sound[44:]), dtype=torch.int16) / 2**15
    samples = F.interpolate(samples[None, None], scale_factor=16_000 / 22_050, mode="linear")

    extract = transformers.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extract(samples.flatten().numpy(), sampling_rate=16_000, return_tensors="pt")
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval()
    assert_same_outputs(lambda x: encoder(x).last_hidden_state, features.input_features)


def test_mamba_2_trains_and_decodes_through_the_causal_functions(monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 1}
    config = transformers.Mamba2Config(vocab_size=500, num_hidden_layers=2, chunk_size=16, **sizes)
    model, tokens = transformers.Mamba2ForCausalLM(config), torch.randint(3, 500, (2, 45))

    def results():
        out = model.train()(tokens, labels=tokens, use_cache=False)
        gradients = torch.autograd.grad(out.loss, list(model.parameters()))
        decoded = model.eval().generate(
            tokens, min_new_tokens=24, max_new_tokens=24, use_cache=True
        )
        return out.logits, gradients, decoded

    theirs = results()
    module = sys.modules[type(model).__module__]
    monkeypatch.setattr(module, "causal_conv1d_update", faltung.torch.causal_conv1d_update)
    # transformers hands on those of its keywords that the package's function has.
    monkeypatch.setattr(
        module,
        "causal_conv1d_fn",
        lambda *tensors, activation, **_: faltung.torch.causal_conv1d_fn(
            *tensors, activation=activation
        ),
    )
    with faltung.torch.enabled():
        ours = results()
        assert {row.problem.split()[0] for row in faltung.torch.report()} == {
            "forward",
            "backward",
            "decode",
        }
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert ours[2][:, 45:].unique().numel() > 10


def test_the_example_names_what_it_sees():
    pytest.importorskip("timm")
    command = [sys.executable, ROOT / "examples/classify.py"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    first = [line.partition(": ")[2] for line in printed.splitlines()[:2]]
    assert first[0] == first[1]
    assert first[0].startswith("bell cote")  # Its nearest class to a pagoda.
