import json
import re

from tests.processes import ROOT


def test_the_example_in_the_readme_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example, {})
    assert json.loads((tmp_path / "runs/mlp/summary.json").read_text())["valid"]["accuracy"] > 0.9
