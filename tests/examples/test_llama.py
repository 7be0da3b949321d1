"""examples/llama, against the `transformers` library."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

FOLDER = Path(__file__).parents[2] / "examples" / "llama"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(FOLDER)
    importlib.import_module("llama")
    llama, operations, weights = map(sys.modules.pop, ("llama", "operations", "weights"))  # other tests have such names

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
pytestmark = pytest.mark.filterwarnings("ignore::tilecore.memo.RecompileWarning")


def tiny(**changes):
    """A random model unlike SmolLM2: its own head, scaled rotations, and sizes that fill no tile."""
    rope = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, head_dim=32, num_hidden_layers=2, vocab_size=2501, max_position_embeddings=256, initializer_range=0.1,
        rope_parameters=rope | {"original_max_position_embeddings": 32}, **changes,
    )  # fmt: skip
    torch.manual_seed(0)
    source = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for gain in (each for each in source.parameters() if each.ndim == 1):
        gain.uniform_(0.5, 1.5)
    return source


def compare(model, source, pieces, steps, tolerance):
    """Read the pieces one after another and then decode, and compare the logits after each with the library's."""
    tokens, found = [], {}
    for piece in pieces:
        tokens += piece
        found[len(tokens) - 1] = model.read(piece).cpu()
    for _ in range(steps):
        assert model.token.item() == found[len(tokens) - 1].argmax()
        tokens.append(model.token.item())
        found[len(tokens) - 1] = model.decode().to("cpu", copy=True)
    with torch.no_grad():
        expected = source(torch.tensor([tokens])).logits[0, list(found)]
    torch.testing.assert_close(torch.stack(list(found.values())), expected, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def smol():
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    except OSError as error:
        pytest.skip(f"{SMOL} cannot be fetched: {error}")


def test_the_float32_logits_of_a_real_model(smol):
    text = "The capital of France is Paris, and the capital of Italy is Rome. " * 4
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL).encode(text)
    compare(llama.Llama(smol, context=128), smol, [tokens[:-6], tokens[-6:-1], tokens[-1:]], 3, 2e-4)


def as_stored(source, stored):
    """Round the library's weights as the example does."""
    for name, weight in source.named_parameters():
        if weight.ndim == 2:
            values, scales, kind = weights.stored_as(stored if "layers" in name or stored != "int4" else "int8", weight)
            if kind == "int4":
                values = (torch.stack([values & 15, values >> 4], -1).flatten(1).int() ^ 8) - 8
            groups = values.float() if scales is None else values.view(*scales.shape, -1) * scales[..., None]
            assert (groups.view(weight.shape) - weight).abs().max() <= weight.abs().max() / 7
            weight.copy_(groups.view(weight.shape))
    return source


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stored", weights.FORMATS)
def test_each_format_of_weights(stored, device):
    model, tokens = llama.Llama(tiny(), stored, device, context=200), list(range(7, 2500, 17))
    tolerance = 1e-4 if model.dtype == "float32" else 0.1
    compare(model, as_stored(tiny(), stored), [tokens[:140], tokens[140:143]], 4, tolerance)
    assert (model.graph is not None) == (device == "cuda")


@pytest.mark.parametrize("stored", ["bfloat16", "int4"])
def test_the_gpus_tiles_in_the_simulator(stored, monkeypatch):
    monkeypatch.setitem(llama.TILES, "cpu", llama.TILES["cuda"])
    for name, function in vars(operations).copy().items():
        if isinstance(function, type(operations.linear)):
            monkeypatch.setattr(operations, name, function.with_options(target="cuda-sim:sm_90a"))
    source = tiny()
    del source.model.layers[1]
    model = llama.Llama(source, stored, context=16)
    compare(model, as_stored(source, stored), [[5, 900, 2500]], 1, 0.1)


def test_what_it_cannot_run_is_refused():
    with pytest.raises(ValueError, match="attention_bias"):
        llama.Llama(tiny(attention_bias=True))
    with pytest.raises(ValueError, match="this model's 256"):
        llama.Llama(tiny(), context=257)
    with pytest.raises(ValueError, match="cannot add 9 tokens to 0, in a context of 8"):
        llama.Llama(tiny(), context=8).read([1] * 9)
    with pytest.raises(ValueError, match="has no token 2501"):
        llama.Llama(tiny(), context=8).read([2501])


def test_the_command(smol):
    options = ["--weights", "float32", "--context", "128", "--tokens", "12"]  # whose kernels the cache has by now
    command = [sys.executable, FOLDER / "chat.py", "What is the capital of France?", *options]
    assert "Paris" in subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=280).stdout
