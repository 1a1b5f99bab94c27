"""Reports and plots, of stored runs and of logs that are written by hand."""

import base64
import dataclasses
import html.parser
import io
import json
import math
import re
import shutil
import types
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import eqtrain as et
from eqtrain import cli
from eqtrain._base.errors import warn
from eqtrain.report.chart import chart
from eqtrain.report.curves import panels_of
from eqtrain.run.logs.tables import FileLogger
from eqtrain.store.folder import RunFolder
from tests.processes import ROOT
from tests.recipes.commands import command, refusal

STORED = ROOT / "tests/promises/format_1/paused"
MARKUP = """<script>alert("a" & 'b') $^$"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(path, metadata=None, **splits):
    """A run folder whose logs have these lists of values, from step 1 on."""
    folder = RunFolder(path)
    folder.write_config({"config": {"run_dir": str(path)}, "metadata": metadata or {}})
    logger = FileLogger(folder)
    for split, columns in splits.items():
        for step, values in enumerate(zip(*columns.values(), strict=True), 1):
            logger.log_scalars(step, split, dict(zip(columns, values, strict=True)))
    return folder


def report(*args):
    """The report as a tree, as an HTML parser sees it."""
    command("report", *args, "--output page.html")
    builder = TreeBuilder()

    class Parser(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            builder.start(tag, dict(attributes))
            if tag in ("meta", "img", "wbr"):
                builder.end(tag)

        handle_endtag, handle_data = builder.end, builder.data

    Parser().feed(Path("page.html").read_text(encoding="utf-8"))
    return builder.close()


def text(element):
    return "".join(element.itertext())


def rows(element):
    """The cells of the first table below `element`, by the first of each row."""
    found = ([text(cell) for cell in row] for row in element.find(".//table").iter("tr"))
    return {first: others for first, *others in found}


def part(page, title):
    (found,) = page.findall(f'.//*[h2="{title}"]') + page.findall(f'.//*[h3="{title}"]')
    return found


def pixels(img):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(img.get("src").partition(",")[2]))))


def test_the_runs_of_the_first_release_are_reported_with_their_scores():
    runs = [shutil.copytree(run, Path(run.name)) for run in sorted(STORED.iterdir())]
    summaries = [json.loads((run / "summary.json").read_text()) for run in runs]
    Path("own/summary.json").unlink()  # As if it were still training.
    page = report(*runs, "--no-review")
    assert rows(page)["classify"][:3] == ["classify", "stop_at", "2"]
    assert rows(page)["own"][:4] == ["none", "unfinished", "2", "21 trainable"]
    best = rows(part(page, "Best validation, by each run's best_metric"))
    for number, metric in enumerate(["top1", "loss", "loss", "rmse", "psnr", "loss"]):
        assert float(best[metric][number]) == pytest.approx(summaries[number]["best_score"], 1e-3)
    assert rows(part(page, "Speed"))["examples per second"][0] == f"{(757.1136 + 216.8209) / 2:.4g}"
    assert not page.findall(".//td[@class='best']")  # Their losses are not comparable.


@pytest.mark.slow
def test_a_recipe_adds_its_review_if_the_data_is_there():
    for name in ("classify", "regress", "vae"):
        shutil.copytree(STORED / name, name)
    config, data = Path("classify/config.yaml"), json.dumps(str(STORED.parent / "images.h5"))
    config.write_text(re.sub(r"\S*images\.h5", lambda _: data, config.read_text()))
    with pytest.warns(et.EqtrainWarning, match="mistakes of .*regress. .*images.h5"):
        page = report("classify regress vae")
    # The stored confusion matrix has two images of each class, all of them taken for b.
    by_class = rows(part(page, "Scores by class"))
    assert (by_class["a"][:2], by_class["b"][:3]) == (["2", "0.000"], ["2", "1.000", "0.500"])
    assert len(part(page, "Worst mistakes, and where the model looks").findall(".//img")) == 4
    assert "images.h5" in text(part(page, "Detailed scores and mistakes"))


def test_runs_of_one_name_are_told_apart_and_only_their_differences_are_compared():
    shared = {"width": 8, "clip": math.nan}
    first = write_run("a/run", shared | {"rate": 0.1}, valid={"loss": [1, 3], "top1": [0, 0.5]})
    first.write_summary({"step": 2, "stopped": "completed", "best_step": 1})
    write_run("b/run", shared | {"rate": 0.2, "new": None}, valid={"loss": [2], "top1": [0.25]})
    write_run("unvalidated", shared | {"rate": 0.1}, train={"loss": [9, 7], "skipped": [0, 0]})
    page = report("a/run b/run unvalidated b/../a/run")
    assert rows(part(page, "Settings")) == {
        "": ["a/run", "b/run", "unvalidated"],
        "metadata.rate": ["0.1", "0.2", "0.1"],
        "metadata.new": ["–", "None", "–"],
    }
    assert rows(part(page, "Best validation, by loss"))["loss"] == ["1", "–", "–"]
    last = part(page, "Last validation")
    assert [text(cell) for cell in last.findall(".//td[@class='best']")] == ["2", "0.5"]
    assert rows(part(page, "Last row of training"))["loss"] == ["–", "–", "7"]
    assert [svg.get("aria-label") for svg in page.iter("svg")] == ["loss", "top1"]
    assert "Always zero: skipped." in text(page)


def test_a_score_is_bold_only_if_its_name_says_which_end_is_best():
    names = ["loss", "balanced_top1", "macro_f1", "top1_error", "top1_baseline", "accuracy_gap"]
    for run in (1, 2):
        write_run(str(run), valid={name: [10 * n + run] for n, name in enumerate(names)})
    assert [text(x) for x in report("1 2").findall(".//td[@class='best']")] == ["1", "12", "22"]


def test_the_overview_reads_what_a_real_run_said_before_during_and_after_training():
    config = et.kit.BackboneTrainConfig(
        2, "run", batch_size=4, devices=1, quiet=True, optimizer=et.OptimizerConfig(warmup=9)
    )
    images = et.data.open_images({"x": np.zeros((4, 1, 1), "u1"), "y": np.arange(4)}).train
    images = dataclasses.replace(images, groups=np.array(["Ada", "Bo"] * 2))
    with pytest.warns(et.EqtrainWarning):
        config.introduce(*config.open_data({"train": images, "valid": images}))
        loader = config.make_loader(np.ones(4, "f4"))
        step = config.make_step(lambda model, x, key: (model * x).mean(), loader)
        state = step.init(jnp.ones(4), key=jax.random.key(0))
        config.settle(seed=0).fit(step, state, loader, callbacks=[lambda _: warn("During.")])
        config.warn_of_result("After.")
    page = report("run")
    assert rows(page)["run"][3:5] == ["4 trainable", "1 × cpu, Layout(data 1)"]
    said = text(page.find(".//p[@class='warning']"))
    assert re.search(r"(?s)warned: After\.\nDuring\.\n.*warm-?up.*also in valid", said)
    assert Path("run/log.txt").read_text().count("\n4 images in 2 groups for training") == 1


def test_the_name_of_a_target_is_not_taken_for_that_of_a_metric():
    targets = ["psnr", "bp", "bp_baseline", "kg/bp"]
    for run in (1, 2):
        columns = {f"{x}/{y}": [0.2 * run**2] for x in ("rmse", "rmse_baseline") for y in targets}
        write_run(str(run), valid=columns)
    page = report("1 2")
    assert [text(cell) for cell in page.findall(".//td[@class='best']")] == ["0.2"] * 4
    assert [[text(title) for title in svg.iter("title")][:2] for svg in page.iter("svg")] == [
        [f"1: valid rmse_baseline/{x}", f"1: valid rmse/{x}"] for x in targets
    ]
    assert text(page).count("log scale") == 4


def reviewed(sections):
    return types.SimpleNamespace(sections=lambda: sections, config=types.SimpleNamespace(fold=None))


def test_a_run_without_validation_is_not_reviewed(monkeypatch):
    monkeypatch.setattr(cli, "_review", lambda run_dir: reviewed({run_dir.name: []}))
    write_run("validated", valid={"loss": [1]})
    write_run("only_trained", train={"loss": [1]})
    titles = [text(title) for title in report("validated only_trained").iter("h2")]
    assert "validated" in titles and "only_trained" not in titles


def test_what_users_have_named_stays_text(monkeypatch):
    folder = write_run(Path(MARKUP), {MARKUP: [MARKUP]}, valid={MARKUP: [1], "=1+1": [2]})
    folder.append(folder.log_file, f"Warning: {MARKUP}\n".encode())
    image = np.arange(6, dtype=np.uint8).reshape(2, 3, 1)
    sections = {
        MARKUP: [{MARKUP: MARKUP, "recall": 0.25, "count": 3, "f1": None}],
        "Mistakes": [{"image": image, "file": f"{MARKUP}\udcff.png"}],
    }
    monkeypatch.setattr(cli, "_review", lambda run_dir: reviewed(sections))
    page = report(Path(MARKUP))
    assert page.find(".//script") is None
    for name in ("h1", "h2", "th", "td", "dt", "dd", "b", "p", "figcaption"):
        assert any(MARKUP in text(element) for element in page.iter(name)), name
    assert [svg.get("aria-label") for svg in page.iter("svg")] == [MARKUP, "=1+1"]
    assert rows(page.findall(".//section")[2])[MARKUP] == ["0.250", "3", "–"]
    assert (pixels(part(page, "Mistakes").find(".//img")) == image).all()
    command("plot", Path(MARKUP))  # Matplotlib would take `$^$` for a faulty formula.


def test_what_cannot_be_had_is_named_and_the_rest_is_written(monkeypatch):
    def review(run_dir):
        raise et.InputError("The photos have moved.")

    monkeypatch.setattr(cli, "_review", review)
    folder = write_run("run", valid={"loss": [2, 1, 3]})
    folder.write_summary({"step": 3, "stopped": "completed", "best_step": 2})
    for step in (1, 2, 3):
        et.save_image(folder.sample_file("shade", step), np.full((4, 4), step, np.uint8))
    folder.sample_file("cut", 3).write_bytes(folder.sample_file("shade", 3).read_bytes()[:50])
    with pytest.warns(et.EqtrainWarning) as caught:
        page = report("run")
    for cause, warning in zip(["have moved", "cut_step0000003.png"], caught, strict=True):
        assert cause in text(page) and cause in str(warning.message)
    assert [pixels(img).max() for img in page.iter("img")] == [2]


def test_only_an_unedited_report_is_replaced(capsys):
    write_run("run")
    command("report run")
    command("report run")
    page = Path("run/report.html")
    assert capsys.readouterr().out == f"Wrote {page.absolute()}\nReplaced {page.absolute()}\n"
    for content in (page.read_bytes().replace(b"<body>", b"<body>My notes"), b"<p>Mine"):
        page.write_bytes(content)
        assert "is not as eqtrain wrote it" in refusal(capsys, "report run")
        assert page.read_bytes() == content
    assert "End it in .html" in refusal(capsys, "report run --output run/train.csv")
    Path("pages.html").mkdir()
    assert "is a folder" in refusal(capsys, "report run --output pages.html")
    assert "missing is no run folder" in refusal(capsys, "report run missing")


def panel(name, values):
    (only,) = panels_of([{"train": {name: dict(enumerate(values, 1))}}])
    return only


def points(figure, kind):
    path = figure.find(f".//path[@class='{kind}']").get("d")
    return np.array(re.findall(r"([\d.]+),([\d.]+)", path), float)


@pytest.mark.parametrize(("name", "values"), [("gap", [-4, 0, 2]), ("loss", [0.01, 1, 10])])
def test_a_point_is_drawn_where_the_axes_have_its_step_and_value(name, values):
    figure = chart(panel(name, values), ["run"])
    across = {x.text: float(x.get("x")) for x in figure.findall(".//text[@class='step']")}
    down = {x.text: float(x.get("y")) - 4 for x in figure.findall(".//text[@class='value']")}
    expected = [(across[str(step)], down[str(value)]) for step, value in enumerate(values, 1)]
    np.testing.assert_allclose(points(figure, "line"), expected, atol=0.11)


def test_a_long_curve_is_thinned_and_keeps_its_spike():
    values = np.zeros(30_000)
    values[[12_345, 20_000]] = 1, math.nan
    figure, peak = (chart(panel("gap", x), ["run"]) for x in (values.tolist(), [0, 1]))
    assert len(points(figure, "line")) == 150
    assert points(figure, "band")[:, 1].min() == points(peak, "line")[1, 1]
    assert "1 not finite" in text(figure)


@pytest.mark.parametrize(
    "values",
    [
        [math.nan, math.inf],
        [1, -math.inf, 2, math.nan],
        [0.05, 0.0500000007],
        [-1.7e308, 1.7e308],
        [1e301, 1e308],
        [5e-324, 1],
        [1e-299, 1e299],
        [0, 5e-324],
    ],
)
def test_any_values_are_drawn_inside_their_chart(values):
    figure = chart(panel("loss", values), ["run"])
    drawn = points(figure, "line")
    assert len(drawn) == np.isfinite(values).sum()
    assert all(0 <= x <= 360 and 0 <= y <= 220 for x, y in drawn)
    assert len({x.text for x in figure.findall(".//text[@class='value']")}) >= 2


@pytest.mark.parametrize(
    ("name", "values", "is_logarithmic"),
    [
        ("loss", [0.9, 0.1, math.nan], True),
        ("dice_loss", [0.9, 0.1], True),
        ("grad_norm/attention.map", [0.9, 0.1], True),
        ("learning_rate", [0.5, 1e-5], True),
        ("loss", [0.9, 0.5], False),
        ("loss", [0.9, 0], False),
        ("test/balanced_top1", [0.001, 0.05], False),
        ("accuracy", [10, 90], False),
        ("bleu", [2, 40], False),
        ("top1_baseline", [0.001, 0.05], False),
        ("grad_norm/map", [0.9, 0.1], True),
        ("hit_rate", [0.1, 0.9], False),
    ],
)
def test_bounded_scores_stay_on_a_linear_axis(name, values, is_logarithmic):
    (only,) = panels_of([{"valid": {name: dict(enumerate(values))}}], [name])
    assert only.is_logarithmic() == is_logarithmic


def test_plot_leaves_out_what_is_always_zero_unless_it_is_asked_for():
    columns = {"top1": [0.01, 0.9], "top1_baseline": [0.1, 0.1], "skipped": [0, 0]}
    write_run("run", valid=columns)
    command("plot run --output default.svg")
    drawing = Path("default.svg").read_text()
    assert drawing.count('id="axes_') == 1 and "<!-- 0.8 -->" in drawing
    command("plot run --metrics skipped --output asked.svg")
    assert "<!-- skipped -->" in Path("asked.svg").read_text()
