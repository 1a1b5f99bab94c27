"""`examples/finetune_lora.py` against `transformers` and PEFT, on the real distilgpt2."""

import dataclasses
import importlib

import equinox as eqx
import numpy as np
import pytest

import eqtrain as et
from examples import finetune_lora as example

download = pytest.mark.download

NAME = "distilbert/distilgpt2"
BASE_BYTES = 4 * 81_912_576
TOKENS = np.array([464, 366, 4480, 1, 2643, 318, 973, 284, 14441, 262, 9706, 50256], np.int32)


def their_model():
    return importlib.import_module("transformers").AutoModelForCausalLM.from_pretrained(NAME)


def their_logits(model):
    torch = importlib.import_module("torch")
    with torch.no_grad():
        return model.eval()(torch.tensor(TOKENS[None]).long()).logits[0].numpy()


def our_logits(model):
    return np.asarray(eqx.filter_jit(model)(TOKENS))


def files(folder):
    return {path: path.stat() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def base_logits():
    return their_logits(their_model())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run that was paused and resumed, and the bytes that it wrote after the pause."""
    folder = tmp_path_factory.mktemp("lora")
    (folder / "text.txt").write_text(example.read_text(None)[:12_000], encoding="utf-8")
    config = example.Config(
        text=folder / "text.txt",
        run_dir=folder / "run",
        adapters=folder / "adapters",
        length=16,
        batch_size=4,
        steps=12,
        log_every=1,
        checkpoint_every=4,
        devices=1,
        quiet=True,
    )
    example.train(dataclasses.replace(config, stop_at=4))
    before = {path: stat.st_mtime_ns for path, stat in files(config.run_dir).items()}
    result = example.main(config)
    after = files(config.run_dir).items()
    return config, result, sum(x.st_size for path, x in after if before.get(path) != x.st_mtime_ns)


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(et.InputError, match="no standard GPT-2"):
        example.train(example.Config(model=str(tmp_path)))


@download
def test_the_logits_are_those_of_transformers(base_logits):
    logits = our_logits(example.load_gpt2(NAME))
    print(f"Largest difference from transformers: {abs(logits - base_logits).max():.1e}")
    np.testing.assert_allclose(logits, base_logits, atol=1e-3, rtol=0)


@download
def test_the_run_resumes_and_lowers_the_held_out_loss(run):
    config, result, _ = run
    train, valid = (
        np.genfromtxt(config.run_dir / name, delimiter=",", names=True)
        for name in ("train.csv", "valid.csv")
    )
    print(f"Held-out loss: {valid['loss']}")
    assert train["step"].tolist() == list(range(1, 13))
    assert valid["step"][0] == 0
    assert result.valid["loss"] < valid["loss"][0] - 0.1


@download
def test_later_checkpoints_add_under_a_hundredth_of_the_base(run):
    config, _, written = run
    total = sum(stat.st_size for stat in files(config.run_dir).values())
    print(f"Two checkpoints and the weights files: {written:,} bytes, of {total:,} in all")
    assert written < BASE_BYTES / 100
    assert total < 1.02 * BASE_BYTES


@download
def test_peft_loads_the_adapters_and_gives_the_same_logits(run, base_logits):
    config, result, _ = run
    peft = importlib.import_module("peft")
    theirs = their_logits(peft.PeftModel.from_pretrained(their_model(), config.adapters))
    ours = our_logits(result.state.model)
    print(f"Largest difference from PEFT: {abs(ours - theirs).max():.1e}")
    assert abs(theirs - base_logits).max() > 0.1
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)
