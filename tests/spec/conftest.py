import json

import pytest


@pytest.fixture
def sources(tmp_path):
    """Writes a config and a spec or a family, and returns the arguments of `load_spec`."""

    def write(config=None, text=None):
        if text is not None:
            (tmp_path / "mine.yaml").write_text(text, encoding="utf-8")
        if config is not None:
            written = config if isinstance(config, str) else json.dumps(config, indent=2, ensure_ascii=False)
            (tmp_path / "config.json").write_text(written, encoding="utf-8")
        return None if text is None else tmp_path / "mine.yaml", None if config is None else tmp_path / "config.json"

    return write
