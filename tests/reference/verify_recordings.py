"""The recordings that the tests of `specjit verify` read, each written by that command.

With torch and transformers installed, run from the repository root: python -m tests.reference.verify_recordings
"""

import tempfile
from pathlib import Path

from compiler.cli import app
from compiler.spec.bundled import bundled
from tests.reference import FOLDER, families

SMALLER = ["--length=11", "--set=hidden_size=32", "--set=vocab_size=48"]
TWO_LAYERS = [*SMALLER, "--set=num_hidden_layers=2"]
TINY = {
    "gemma2": TWO_LAYERS,
    "granite": TWO_LAYERS,
    "deepseek_v3": TWO_LAYERS,
    "gpt_neox": TWO_LAYERS,
    "qwen3_5_moe": [*SMALLER, '--set=layer_types=["linear_attention", "full_attention"]'],
}


def path_of(name: str) -> Path:
    return FOLDER / "recorded" / f"verify_{name}.safetensors"


def record(name: str, spec: Path, *flags: str) -> None:
    app(["verify", str(spec), "--record", str(path_of(name)), *flags], standalone_mode=False)


if __name__ == "__main__":
    from tests.test_docs import tutorial_family

    for name, flags in TINY.items():
        record(name, bundled("families")[name], *flags)
    with tempfile.TemporaryDirectory() as folder:
        (bitnet := Path(folder, "bitnet.yaml")).write_text(tutorial_family())
        record("bitnet", bitnet, *TWO_LAYERS)
        checkpoint = families.write_checkpoint("bitnet", Path(folder, "bitnet"))
        record("bitnet_checkpoint", bitnet, "--weights", str(checkpoint), "--length=11")
