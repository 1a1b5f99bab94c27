"""The commands and the names that the manual mentions exist."""

import functools
import operator
import re
import shlex

import pytest
import tyro

import eqtrain as et
from eqtrain import cli
from tests.docs.pages import PAGES, blocks
from tests.docs.tables import API_ROW
from tests.promises import interface


def commands():
    for page in PAGES:
        for block in blocks(page, "sh"):
            lines = block.replace("\\\n", " ").replace("python examples/train_", "eqtrain ")
            for line in re.findall(r"\beqtrain ([^\n\"#]*)", lines):
                yield line.replace(".py", " train", 1).strip()


@pytest.mark.parametrize("line", dict.fromkeys(commands()))
def test_a_command_in_the_manual_is_understood(line, monkeypatch):
    class Understood(Exception):
        pass

    def understand(*_, **__):
        raise Understood

    def parse(fn, name, args):
        args = args[: args.index("--model.builder")] if "--model.builder" in args else args
        tyro.cli(functools.wraps(fn)(lambda *a, **k: understand()), args=args)

    monkeypatch.setattr(cli, "_call", parse)
    monkeypatch.setattr(cli.process, "keep_freed_memory", lambda: None)
    for recipe in cli.RECIPES:
        monkeypatch.setattr(f"eqtrain.recipes.{recipe}.train.train", understand)
    with pytest.raises(Understood):
        cli.main(shlex.split(line))


def test_the_api_page_has_every_public_name():
    listed = [f"eqtrain.{x}" for x in API_ROW.findall(PAGES["api"].read_text(encoding="utf-8"))]
    assert sorted(listed) == sorted(name for name, _ in interface.public_names())


@pytest.mark.parametrize("page", PAGES)
def test_a_name_that_the_manual_mentions_exists(page):
    for path in re.findall(r"\bet\.([\w.]*\w)", PAGES[page].read_text(encoding="utf-8")):
        assert operator.attrgetter(path)(et) is not None
