import pytest

import eqtrain as et
from eqtrain._base.paths import as_path
from eqtrain.exports import export_files


def test_an_export_replaces_only_its_own_objects(url):
    path = as_path(url) / "model.safetensors"
    for beside in ({"config.json": {}, "more.json": {}}, {"config.json": {"new": 1}}):
        export_files.write(path, b"weights", {}, format="safetensors", beside=beside)
    names = sorted(file.name for file in path.parent.iterdir())
    assert names == ["config.json", "model.safetensors", "model.safetensors.json"]
    export_files.require_replaceable(path, names[:2])
    with pytest.raises(et.InputError, match=f"{url}/config.json exists"):
        export_files.require_replaceable(path.with_name("other.safetensors"), ["config.json"])
