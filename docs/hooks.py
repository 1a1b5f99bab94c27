"""Makes pages of the README and the changelog, and fills the API page with the docstrings."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_LINK_TO_SOURCE = re.compile(r"\[`et\.([\w.]+)`\]\(\.\./src/.*?\)")
# Only eqtrain makes these, so their constructors are not shown.
_RETURNED = {"Step", "TrainState", "Context", "Plan", "Result", "Event", "data.ImageSource"}
_RETURNED |= {"NonFiniteError", "PostMortem", "Interrupted"}
_USES_OF_A_MODEL = "image_loader, load_model, describe_weights, apply, embed, audit, of_published"


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name, page in {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}.items():
        text = (Path(config.docs_dir).parent / name).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Puts the docstrings below each table of names. A name links there, and not to its source."""
    if page.file.src_uri != "api.md":
        return re.sub(r"\]\((\.\./)?CHANGELOG\.md", "](changelog.md", markdown)
    return re.sub(r"(?m)(^\|.*\n?)+", lambda table: _with_docstrings(table[0]), markdown)


def on_page_content(html: str, **_: Any) -> str:
    """Makes links of the names after "See also:", and keeps each flag on one line."""
    html = re.sub(r"<code>([^<\n]*-[^<]*)</code>", _unbroken, html)
    name, link = r"<code>et\.([\w.]+)</code>", r'<a href="#eqtrain.\1">\g<0></a>'
    return re.sub(r"<p>See also: <code>et\..*", lambda line: re.sub(name, link, line[0]), html)


def _unbroken(code: re.Match[str]) -> str:
    """A browser would break a line after any hyphen."""
    words = (f'<span class="word">{word}</span>' for word in code[1].split())
    return f"<code>{' '.join(words)}</code>"


def _with_docstrings(table: str) -> str:
    blocks = [_LINK_TO_SOURCE.sub(r"[`et.\1`][eqtrain.\1]", table)]
    for name in _LINK_TO_SOURCE.findall(table):
        options = "\n    options: {merge_init_into_class: false}" if name in _RETURNED else ""
        if name == "kit.BackboneTrainConfig":
            options = f"\n    options: {{inherited_members: [{_USES_OF_A_MODEL}]}}"
        blocks.append(f"::: eqtrain.{name}{options}\n")
    return "\n\n".join(blocks)
