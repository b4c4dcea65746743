import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from compiler.errors import Error
from compiler.tools.check import check
from compiler.weights.sources import literal, resolve
from tests.reference import families, tiny


@pytest.fixture
def folder(tmp_path):
    return tiny.write_checkpoint("gpt_oss", tmp_path / "model")


def test_a_folder_is_a_spec_and_its_weights(folder):
    spec, files = resolve(folder, None)
    assert (spec.hidden, files.find("config.json")) == (128, folder / "config.json")
    assert resolve(None, str(folder)) == (spec, files)
    assert resolve(str(folder), "random") == (spec, None)
    assert resolve(folder / "config.json", None) == (spec, None)


def test_an_edited_spec_wins_over_the_config(folder, tmp_path):
    edited = tmp_path / "edited.yaml"
    edited.write_text(literal(folder, None).replace("window: 12", "window: 5").replace("clamp: 7", "clamp: 3"))
    ops = {use.path: use.op for use in resolve(edited, folder)[0].uses()}
    assert (ops["layers.0.attention"].window, ops["layers.0.experts"].activation.clamp) == (5, 3)


def test_check_compares_a_folder(folder):
    assert check(str(folder), None).endswith("holds every parameter, in the mxfp4 layout.")
    with pytest.raises(Error, match=re.escape("is [384, 128], but the spec needs [201088, 2880]")):
        check("gpt-oss-20b", str(folder))


@pytest.mark.parametrize(
    ("spec", "weights", "message"),
    [
        ("gpt-oss-20", None, "did you mean `gpt-oss-20b`?"),
        ("models/mine.yaml", None, "no such file or folder"),
        ("gpt-oss-20b", "./missing", "`./missing` is not a folder"),
        ("gpt-oss-20b", __file__, "pass the folder"),
        (None, "random", "name a spec"),
    ],
)
def test_mistyped_names(spec, weights, message):
    with pytest.raises(Error, match=re.escape(message)):
        resolve(spec, weights)


CHECK = "import sys; from compiler.tools.check import check; print(check(sys.argv[1], None))"
BIND = (
    "import sys, compiler.weights.binding as b, compiler.weights.sources as s; b.bind(*s.resolve(sys.argv[1], None));"
)


class Hub(SimpleHTTPRequestHandler):
    """Serves one folder as `owner/model`, and as `mirror/model`, whose errors carry no code."""

    def send_head(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        self.path = "/" + rest.partition("/")[2]
        status, code = {"owner/model": (404, "EntryNotFound"), "owner/gated": (403, "GatedRepo")}.get(
            repository, (404, "RepoNotFound")
        )
        if repository.endswith("/model") and Path(self.translate_path(self.path)).is_file():
            return super().send_head()
        self.send_response(status)
        if repository.startswith("owner/"):
            self.send_header("X-Error-Code", code)
        return self.end_headers()

    def end_headers(self):
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{self.path.encode().hex()}"')
        super().end_headers()


@pytest.fixture
def check_on_hub(folder, tmp_path):
    """huggingface_hub reads its settings once, on import, so each check gets a process of its own."""

    def run(name, offline=False, download=False):
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_OFFLINE": str(int(offline)),
            "NO_PROXY": "127.0.0.1",
        }
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        command = [sys.executable, "-c", (BIND if download else "") + CHECK, name]
        result = subprocess.run(command, env=inherited | settings, cwd=Path(__file__).parents[2], capture_output=True)
        return (result.stdout or result.stderr).decode().splitlines()[-1]

    with ThreadingHTTPServer(("127.0.0.1", 0), lambda *request: Hub(*request, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield run
        server.shutdown()


@pytest.mark.slow
def test_only_indexed_shards_are_downloaded_and_they_work_offline(check_on_hub, folder, tmp_path):
    needed = {path.name for path in folder.iterdir()}
    (folder / "consolidated.safetensors").write_text("another copy")
    assert "hub cannot be reached" in check_on_hub("owner/model", offline=True)
    assert "holds every parameter" in check_on_hub("owner/model")
    assert not list(tmp_path.glob("home/**/*.safetensors")), "checking reads only the headers"
    assert "holds every parameter" in check_on_hub("owner/model", download=True)
    assert {path.name for path in tmp_path.glob("home/hub/*/snapshots/*/*")} == needed
    assert "holds every parameter" in check_on_hub("owner/model", offline=True)


def test_a_mirror_that_lacks_the_index_is_not_taken_for_offline(check_on_hub, folder):
    shutil.rmtree(folder)
    families.write_checkpoint("llama", folder)
    (folder / "model.safetensors.index.json").unlink()
    (folder / "model-00000.safetensors").rename(folder / "model.safetensors")
    assert "holds every parameter" in check_on_hub("mirror/model", download=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [("owner/gated", "is gated"), ("owner/typo", "check the spelling"), ("mirror/typo", "check the spelling")],
)
def test_hub_refusals_name_their_cause(check_on_hub, name, message):
    assert message in check_on_hub(name)
