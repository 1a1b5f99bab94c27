import dataclasses
import enum
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pytest

import eqtrain as et
from tests import models
from tests.run.test_fit import small_fit


@dataclasses.dataclass(frozen=True)
class Config:
    """Does a thing."""

    batch_size: int = 8
    """How many at once."""
    name: str = "a"
    shape: tuple[int, int] = (1, 1)
    data: Path | None = None
    mode: Literal["on", "off"] = "on"
    optimizer: et.OptimizerConfig = et.OptimizerConfig(warmup=7)


@pytest.fixture
def parse(tmp_path):
    def parse(content, *flags, cls=Config, **options):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return et.parse_config(cls, ["--config", str(path), *flags], **options)

    return parse


def test_flags_beat_the_file_which_beats_the_preset_and_the_defaults(parse):
    presets = {
        "big": Config(
            batch_size=64, name="big", shape=(9, 9), optimizer=et.OptimizerConfig(warmup=1)
        )
    }
    text = "batch-size: 16\nname: file\noptimizer: {learning_rate: 1, momentum: 0.5}"
    flags = "--preset", "big", "--name", "flag", "--optimizer.momentum", "0.25"
    optimizer = et.OptimizerConfig(warmup=1, learning_rate=1, momentum=0.25)
    assert parse(text, *flags, presets=presets) == Config(16, "flag", (9, 9), optimizer=optimizer)
    assert parse("") == parse("# nothing\noptimizer:\n") == Config()


TYPED = "name: café\nbatch_size: 010\nshape: [1e3, 2_000]\noptimizer:\n  learning_rate: 1e-4\n"


@pytest.mark.parametrize(
    "content",
    [TYPED.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")]
    + [TYPED.replace("\n", "\r\n"), f"---\n{TYPED}data: None"],
)
def test_a_file_is_read_as_people_type_and_save_it(parse, content):
    optimizer = et.OptimizerConfig(warmup=7, learning_rate=0.0001)
    assert parse(content) == Config(10, "café", (1000, 2000), optimizer=optimizer)


def test_quotes_do_not_hide_a_fields_type(parse):
    text = """{batch_size: "256", name: '007', shape: ["1", "2"], mode: "off", data: "1.10",
    optimizer: {learning_rate: "1e-4"}}"""
    optimizer = et.OptimizerConfig(warmup=7, learning_rate=0.0001)
    assert parse(text) == Config(256, "007", (1, 2), Path("1.10"), "off", optimizer)
    assert parse('steps: 3\nquiet: "true"', cls=et.FitConfig).quiet is True


def test_text_stays_text_where_text_is_expected(parse):
    config = parse("name: 007\nmode: off\ndata: 1.10")
    assert (config.name, config.mode, config.data) == ("007", "off", Path("1.10"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("batchsize: 1", "no option 'batchsize'. Did you mean 'batch_size'?"),
        ("learning_rate: 1", "Did you mean 'optimizer.learning_rate'?"),
        (
            "optimizer: {warmpu: 1}",
            "'optimizer.warmpu'. Did you mean 'optimizer.warmup'?",
        ),
        ("name: a\nbatch_size: 1\nname: b", "'name' is on lines 1 and 3"),
        ("batch_size: 1\nbatch-size: 2", "'batch-size' is on lines 1 and 2"),
        ("batch_size: 1.5", "batch_size must be of the type int, but is 1.5"),
        ('batch_size: "1.5"', "batch_size must be of the type int, but is 1.5"),
        ("batch_size: true", "batch_size must be of the type int"),
        (
            "optimizer:\n  learning_rate: 0,001",
            "learning_rate must be of the type float, but is '0,001'",
        ),
        ("shape: [1, 2, 3]", "shape must be of the type tuple[int, int]"),
        ("optimizer: adam", "optimizer is a group of options"),
        ("optimizer: {name: adam}", "Did you mean 'adamw'?"),
        ("optimizer: {momentum: 2}", "momentum must lie in [0, 1)"),
        ("optimizer:\n\tname: sgd", "line 2, is no valid YAML"),
        ("batch_size:4", "with a space after the colon"),
        ("name: !!python/object/apply:os.getcwd []", "is no valid YAML"),
        pytest.param("#" * 2**21, "larger than", id="huge"),
        pytest.param("a: " + "[" * 1000 + "]" * 1000, "nests deeper", id="deep"),
        pytest.param(
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "expands to over",
            id="aliases",
        ),
    ],
)
def test_a_bad_file_gets_one_clear_message(parse, capsys, content, message):
    with pytest.raises(SystemExit, match="2"):
        parse(content)
    printed = capsys.readouterr().err
    assert message in " ".join(printed.replace("│", " ").split())
    assert "Traceback" not in printed


def test_a_field_without_a_default_can_come_from_either_source(parse):
    assert parse("steps: 3", cls=et.FitConfig) == et.FitConfig(3)
    assert parse("log_every: 3", "--steps", "5", cls=et.FitConfig) == et.FitConfig(5, log_every=3)


class Activation(enum.Enum):
    GELU = "gelu"
    RELU = "relu"


@dataclasses.dataclass(frozen=True)
class Layer:
    width: int = 1


@dataclasses.dataclass
class Varied:
    layers: tuple[Layer, ...] = ()
    weights: dict[int, float] = dataclasses.field(default_factory=dict)
    tags: frozenset[str] = frozenset()
    files: Sequence[Path] = ()
    activation: Activation = Activation.RELU
    inner: Layer | None = None
    doubled: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.doubled = 2 * len(self.layers)


def test_ordinary_fields_are_read_stored_and_read_again(parse, tmp_path):
    text = "layers: [{width: 2}]\nweights: {1: 2}\ntags: [a]\nfiles: [/a]\nactivation: gelu\n"
    config = parse(text + "inner.width:\xa03", cls=Varied)
    expected = (Layer(2),), {1: 2.0}, frozenset("a"), (Path("/a"),), Activation.GELU, Layer(3)
    assert dataclasses.replace(config, files=tuple(config.files)) == Varied(*expected)
    small_fit(1, tmp_path / "run", fit={"metadata": config})
    assert et.load_config(Varied, tmp_path / "run") == Varied(*expected)


@pytest.mark.parametrize("flags", [[], ["--rate", "1"]])
def test_post_init_runs_once(flags):
    @dataclasses.dataclass
    class Scaled:
        rate: float = 1

        def __post_init__(self):
            self.rate *= 2

    assert et.parse_config(Scaled, flags).rate == 2


def test_docstrings_are_the_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        et.parse_config(Config, ["--help"])
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("Does a thing.", "How many at once.", "--config"))


def test_a_runs_stored_configuration_is_a_configuration_file(tmp_path):
    config = Config(
        name="1e3", data=tmp_path, mode="off", optimizer=et.OptimizerConfig(warmup="1ep")
    )
    small_fit(1, tmp_path, fit={"metadata": config})
    assert et.load_config(Config, tmp_path) == config
    assert et.parse_config(Config, [f"--config={tmp_path / 'config.yaml'}"]) == config


def test_every_option_of_the_step_and_the_layout_is_a_flag():
    flags = """--steps 5 --batch-size 32 --accumulate 2 --precision f16
        --precision-overrides down f32
        --loss-scale.initial 8 --loss-scale.period 1 --ema 0.5 --freeze embedding.*
        --per-layer-norms
        --devices 4 --layout fsdp
        --model-axis-size 2 --sharding-rules up.weight model,None --quiet"""
    config = et.parse_config(et.TrainConfig, flags.split())
    loader = config.make_loader(models.sentences())
    step = config.make_step(models.token_loss, loader)
    result = config.fit(step, step.init(models.TokenModel(), key=models.KEY), loader)
    assert str(step.layout) == "Layout(data 2 × model 2, FSDP, up.weight: (model, None))"
    assert result.state.ema_model.up.weight.addressable_shards[0].data.shape == (16, 8)
    assert result.state.loss_scale.value == 8 * 2**5
    assert "grad_norm/up" in result.train
    models.assert_identical(result.state.model.embedding, models.TokenModel().embedding)
    with pytest.raises(et.InputError, match="2 devices × 2 microbatches"):
        step(result.state, models.sentences(2))
    assert step.definition.settings["precision"] == "p=f32,c=f16,n=f32; down: p=f32,c=f32,n=f32"


def test_a_mapping_is_one_flag_whatever_its_default():
    @dataclasses.dataclass(frozen=True)
    class Ruled:
        rules: dict[str, str] = dataclasses.field(default_factory=lambda: {"a.b": "c"})

    assert et.parse_config(Ruled, []).rules == {"a.b": "c"}
    assert et.parse_config(Ruled, ["--rules", "x", "y,z"]).rules == {"x": "y,z"}
    with pytest.raises(SystemExit, match="2"):
        et.parse_config(Ruled, ["--rules", "x"])


def test_a_new_default_without_an_annotation_is_refused():
    with pytest.raises(et.InputError, match=r"Mine\.batch_size has no annotation"):

        class Mine(et.TrainConfig):
            batch_size = 32


def test_a_subclass_may_have_slots():
    @dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
    class Slotted(et.FitConfig):
        width: int = 3

    assert et.parse_config(Slotted, ["--steps", "2"]).width == 3
