"""Shrinks transformers' default config for a family, and moves its settings off their defaults."""

import copy
import dataclasses
import json
import tempfile
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from safetensors import safe_open

from compiler.errors import CapabilityError, Error, SpecError, warn
from compiler.quoting import quote
from compiler.spec import load_spec
from compiler.spec.bundled import TINY_SETTINGS
from compiler.spec.document import read_document
from compiler.spec.faults import Faults, suggest
from compiler.tools.verify.oracle import failing_as, import_transformers, model_class
from compiler.tools.verify.tiny_checkpoint import MOST_PARAMETERS
from compiler.weights.files import one_line

type Settings = dict[str, Any]

REMEDY = "mend its config with `--set NAME=VALUE`, or pass a checkpoint as `--weights`"
_LAYER_COUNTS = range(4, 13)


def tiny_model(family: Path, given: Settings) -> tuple[Settings, dict[str, list[int]]]:
    """The config and the tensors' shapes, as `save_pretrained` writes them. `given` overrides any setting."""
    given = dict(given)
    model_type = _model_type(family, given.pop("model_type", None))
    with failing_as(f"cannot make a tiny `{model_type}` checkpoint", REMEDY):
        defaults = _defaults(model_type)
        table = read_document(TINY_SETTINGS, Faults()).plain()
        # A mapping that holds sizes, such as one for each layer, is derived from the others.
        flat = {key: value for key, value in defaults.items() if not isinstance(value, dict)}
        sizes = _from_table(table["sizes"], flat)
        for key, companions in table["beside"].items():
            if key in defaults:
                sizes |= {name: value for name, value in companions.items() if not _is_derived(model_type, name)}
        varied = _from_table(table["varied"], defaults) | _flipped(table["flipped"], defaults)
        varied = {key: value for key, value in varied.items() if key not in sizes and key not in given}
        _check_keys(given, [*defaults, *sizes, *table["varied"]], model_type)
        if not given.keys() & _layer_count_keys(model_type):
            sizes |= _layer_count(model_type, sizes | given, defaults)

        def load(settings: Settings) -> None:
            with tempfile.TemporaryDirectory() as folder:
                _config(model_type, sizes | settings | given).save_pretrained(folder)
                load_spec(family, Path(folder, "config.json"))

        return _saved_form(_config(model_type, sizes | _accepted(varied, load) | given))


def _model_type(family: Path, given: object) -> str:
    """The first that the family matches and that is a model of text alone."""
    transformers = import_transformers()
    match = read_document(family, Faults()).plain().get("match")
    listed = given or (match.get("model_type") if isinstance(match, dict) else None) or []
    names = listed if isinstance(listed, list) else [listed]
    for name in names:
        if isinstance(name, str) and name in transformers.CONFIG_MAPPING:
            config = transformers.CONFIG_MAPPING[name]
            if config in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and "text_config" not in config.sub_configs:
                return name
    problem = f"transformers {transformers.__version__} has no causal language model of text alone among {quote(names)}"
    raise CapabilityError(
        f"cannot make a tiny checkpoint: {problem if names else 'the family matches no `model_type`'}; "
        "pass a checkpoint as `--weights`"
    )


def _config(model_type: str, settings: Settings) -> Any:
    return import_transformers().AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def _defaults(model_type: str) -> Settings:
    config = _config(model_type, {})
    return {field.name: None for field in dataclasses.fields(config)} | config.to_dict()


def _is_derived(model_type: str, key: str) -> bool:
    return isinstance(getattr(import_transformers().CONFIG_MAPPING[model_type], key, None), property)


def _from_table(table: Settings, defaults: Settings) -> Settings:
    """The table's values for the keys that the config has, at any depth. The first pattern that matches counts."""
    settings = {}
    for key, default in defaults.items():
        pattern = next((pattern for pattern in table if fnmatchcase(str(key), pattern)), None)
        if pattern is not None:
            settings[key] = table[pattern]
        elif isinstance(default, dict) and (inner := _from_table(table, default)):
            settings[key] = default | inner
    return settings


def _flipped(keys: list[str], defaults: Settings) -> Settings:
    return {key: not defaults[key] for key in keys if isinstance(defaults.get(key), bool)}


def _check_keys(given: Settings, known: list[str], model_type: str) -> None:
    """transformers keeps any key, so a misspelt one would change nothing in silence."""
    for key in given:
        if key not in known:
            warn(f"transformers' `{model_type}` config has no `{one_line(key)}` by default; {suggest(key, known)}")


def _layer_count_keys(model_type: str) -> list[str]:
    aliases = import_transformers().CONFIG_MAPPING[model_type].attribute_map
    return [aliases.get("num_hidden_layers", "num_hidden_layers"), "num_hidden_layers"]


def _layer_count(model_type: str, settings: Settings, defaults: Settings) -> Settings:
    """The fewest layers that show every kind of attention that the full model has."""
    key = _layer_count_keys(model_type)[0]
    if key not in defaults:
        return {}
    if settings.get("layer_types"):
        return {key: len(settings["layer_types"])}
    wanted = set(defaults.get("layer_types") or ())
    for count in _LAYER_COUNTS:
        config = _config(model_type, settings | {key: count})
        if wanted <= set(getattr(config, "layer_types", None) or ()):
            return {key: count}
    warn(f"the tiny checkpoint lacks some of the model's layer types, {quote(sorted(wanted))}; `--set` them")
    return {key: _LAYER_COUNTS[0]}


def _accepted(varied: Settings, load: Callable[[Settings], None]) -> Settings:
    """Those of the settings that both sides can load. A family may well refuse what no published model uses."""
    if not _refusal(varied, load):
        return varied
    load({})
    accepted: Settings = {}
    for key, value in varied.items():
        if refusal := _refusal(accepted | {key: value}, load):
            warn(f"the tiny checkpoint leaves `{key}` at its default, since {quote(value)} is refused: {refusal}")
        else:
            accepted[key] = value
    return accepted


def _refusal(settings: Settings, load: Callable[[Settings], None]) -> str | None:
    try:
        with failing_as("transformers rejects it"):
            load(settings)
    except Error as error:
        reason = str(error).splitlines()[0]
        return reason.partition(": ")[2] if isinstance(error, SpecError) else reason
    return None


def _saved_form(config: Any) -> tuple[Settings, dict[str, list[int]]]:
    """Only saving shows the published names, which differ from those in memory for many models."""
    import torch

    with torch.device("meta"):
        outline = model_class(config).from_config(copy.deepcopy(config))
    if not outline.all_tied_weights_keys:  # Some models store a head of their own whatever the config says.
        config.tie_word_embeddings = False
    parameters = outline.num_parameters()
    if parameters > MOST_PARAMETERS:
        raise CapabilityError(
            f"cannot make a tiny `{config.model_type}` checkpoint: with the usual sizes shrunk it still has "
            f"{parameters:,} parameters; {REMEDY}"
        )
    with tempfile.TemporaryDirectory() as folder:
        model_class(config).from_config(config).save_pretrained(folder)
        with safe_open(Path(folder, "model.safetensors"), framework="pt") as file:
            tensors = file.get_tensors()
        written = json.loads(Path(folder, "config.json").read_bytes())
    if table := next((name for name, tensor in tensors.items() if not tensor.is_floating_point()), None):
        raise CapabilityError(
            f"cannot make a tiny `{config.model_type}` checkpoint: {table} holds integers, which cannot be drawn at "
            "random; pass a checkpoint as `--weights`"
        )
    return written, {name: list(tensor.shape) for name, tensor in sorted(tensors.items())}
