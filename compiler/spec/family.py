"""Families: specs whose values a `config.json` fills."""

from dataclasses import dataclass, replace
from pathlib import Path

from compiler.spec.bundled import bundled, follow
from compiler.spec.config import Config
from compiler.spec.definitions import kinds_in
from compiler.spec.document import KeyPath, Node, read_document, without_nulls
from compiler.spec.faults import Faults, file_error, show
from compiler.spec.layers import fill_layers
from compiler.spec.outline import MAX_LAYERS, SPEC_KEYS
from compiler.spec.scope import Scope
from compiler.spec.tracing import Traced, all_reads
from compiler.spec.typos import check_fields, check_names, words_in

_FAMILY_KEYS = ("match", "extends", "defaults", "let", "supports", "harmless", "refusal")
_MERGED_DEPTH = {"defaults": 1, "let": 1, "supports": 1, "define": 1, "layer_types": 1, "ops": 2}
# The keys of a config that are read outside any expression.
_FIXED_KEYS = ("model_type", "text_config", "eos_token_id")


@dataclass(frozen=True)
class FilledFamily:
    spec: Node
    vouched: frozenset[KeyPath]
    """The keys that `supports` holds to one value. They need no other use."""
    harmless: list[str]
    """The family's own patterns for keys that may go unread."""


def is_family(root: Node) -> bool:
    return isinstance(root.value, dict) and any(key in root.value for key in _FAMILY_KEYS)


def find_family(config: Config, faults: Faults) -> Node:
    """The bundled family that matches `config`."""
    # Reading them all takes a tenth of a second, and most are named after their `model_type`.
    if path := bundled("families").get(str(config.values.get("model_type"))):
        root = read_document(path, faults)
        if (condition := root.entries(faults).get("match")) and _matches(condition, config, faults):
            return root
    families = {name: read_document(path, faults) for name, path in bundled("families").items()}
    conditions = {name: match for name, root in families.items() if (match := root.entries(faults).get("match"))}
    for name, condition in conditions.items():
        if _matches(condition, config, faults):
            return families[name]
    wanted = {*_FIXED_KEYS, *(key for condition in conditions.values() for key in _keys_of(condition, faults))}
    config.check_disguised_keys(wanted, faults)
    faults.raise_any()
    raise file_error(
        config.path,
        f"no bundled family matches {_identity(config)}. `specjit families` lists them; "
        "for another model, write a family file and pass it as the spec.",
    )


def fill_family(root: Node, config: Config, faults: Faults) -> FilledFamily:
    """The literal spec that `config` selects. Ops and layer types that it does not use are left out, uncomputed."""
    condition = root.entries(faults).get("match")
    if condition and not _matches(condition, config, faults):
        config.check_disguised_keys({*_FIXED_KEYS, *_keys_of(condition, faults)}, faults)
        raise faults.fatal(condition.place, f"this family does not match {_identity(config)}; change `match`")
    lineage = _lineage(root, faults, (root.place.file.resolve(),))
    sections, inherited = _merged(lineage), _merged(lineage[:-1])
    if refusal := sections.get("refusal"):
        message = f"{_identity(config)} is not supported: {' '.join(str(refusal.plain()).split())}"
        raise faults.fatal(config.place_of("model_type") or refusal.place, message)

    words = words_in(sections.values())
    tables = {key: sections.pop(key).entries(faults) if key in sections else {} for key in _MERGED_DEPTH}
    config.check_disguised_keys({*_FIXED_KEYS, *words, *tables["supports"]}, faults)
    scope = Scope(config, tables["defaults"], tables["let"], without_nulls(tables["supports"]), faults)
    ops, layer_types = tables["ops"], tables["layer_types"]
    definitions = without_nulls(tables["define"])
    check_fields(ops, definitions, faults)
    with faults.prerequisite():
        vouched = _check_supports(scope)
    with faults.prerequisite():  # The layers decide what else is computed.
        layers = {"layers": _fill_types(sections["layers"], scope)} if "layers" in sections else {}
    earlier = len(faults)
    spec = {key: layers.get(key) or scope.fill(node) for key, node in sections.items() if key != "harmless"}
    harmless = _harmless(lineage, scope)
    names = fill_layers(spec, root.place, ops, layer_types, scope)
    _caution_mixed_types(lineage, names, faults)
    spec["define"] = Node(_fill_definitions(definitions, spec, scope), root.place)
    incomplete = len(faults) > earlier
    if root.place.file.resolve() != bundled("families")["decoder"].resolve():  # It offers names to its heirs.
        introduced = {key: _introduced(table, inherited.get(key)) for key, table in tables.items()}
        check_names(introduced, tables, sections, names, faults)
    if incomplete:  # A failed expression left a null, which would be reported again as a missing value.
        faults.raise_any()
    return FilledFamily(replace(root, value=spec), vouched, harmless)


def _check_supports(scope: Scope) -> frozenset[KeyPath]:
    """Returns the keys behind the names that can have only one value, or null."""
    vouched: set[KeyPath] = set()
    for name, allowed in scope.supports.items():
        checked = scope.fill(Node(f"${name}", allowed.start))  # Looking a name up checks it, and no op may do so.
        if sum(item.value is not None for item in allowed.items()) <= 1:
            vouched.update(all_reads(checked))
    return frozenset(vouched)


def _harmless(lineage: list[dict[str, Node]], scope: Scope) -> list[str]:
    """The patterns of every generation."""
    patterns = []
    for own in lineage:
        if "harmless" not in own:
            continue
        # An heir may leave an ancestor's condition without a value. That is no fault: the key is then listed.
        faults = scope.faults if own is lineage[-1] else Faults()
        for item in replace(scope, faults=faults).fill(own["harmless"]).items():
            if isinstance(item.value, str):
                patterns.append(item.value)
            elif item.value is not None:
                faults.add(item.place, f"`harmless` takes a list of the config's keys, not {show(item.value)}")
    return patterns


def _caution_mixed_types(lineage: list[dict[str, Node]], used: set[str], faults: Faults) -> None:
    """A change to `dense` is usually meant for `sliding` too. Inherited as it is, that is another model's layer."""
    tables = [own["layer_types"].value for own in lineage if "layer_types" in own]
    versions: dict[str, list[tuple[int, Node]]] = {}
    for generation, table in enumerate(tables):
        for name, node in table.items() if isinstance(table, dict) else ():
            if name in used:
                versions.setdefault(name, []).append((generation, node))
    for name, history in versions.items():
        generation, node = history[-1]
        if len(history) == 1 or node.plain() == history[-2][1].plain():
            continue
        older = [other for other in versions if versions[other][-1][0] < generation]
        if _is_bundled(node.place.file):  # Its bundled ancestors' changes are known to agree with it.
            older = [other for other in older if len(versions[other]) == 1]
        if older:
            others = ", ".join(f"`{other}`" for other in older)
            faults.caution(
                node.start,
                f"the layer type `{name}` is overridden here, but other layers inherit {others} unchanged; "
                f"write {others} under your family's `layer_types` too, with the same change if it applies",
            )


def _is_bundled(file: Path) -> bool:
    file = file.resolve()
    namesake = bundled("families").get(file.stem)
    return namesake is not None and namesake.resolve() == file


def _introduced(table: dict[str, Node], inherited: Node | None) -> dict[str, Node]:
    old = inherited.value if inherited and isinstance(inherited.value, dict) else {}
    return {name: node for name, node in table.items() if name not in old}


def _identity(config: Config) -> str:
    model_type = config.values.get("model_type")
    return f"`model_type` {show(model_type)}" if model_type else "a config with no `model_type`"


def _keys_of(condition: Node, faults: Faults) -> list[str]:
    keys = condition.entries(faults).get("keys")
    return [str(item.value) for item in keys.items()] if keys else []


def _matches(condition: Node, config: Config, faults: Faults) -> bool:
    tests = condition.entries(faults, ("model_type", "keys"))
    wanted = {key: [item.value for item in node.items()] for key, node in tests.items()}
    return config.values.get("model_type") in wanted.get("model_type", [None]) and all(
        str(key) in config.values for key in wanted.get("keys", [])
    )


def _lineage(root: Node, faults: Faults, visiting: tuple[Path, ...]) -> list[dict[str, Node]]:
    """The sections of each file, from the first ancestor to `root`."""
    own = root.entries(faults, (*_FAMILY_KEYS, *SPEC_KEYS))
    own.pop("match", None)
    if parent := own.pop("extends", None):
        path = follow(parent, "families", faults, visiting)
        return [*_lineage(read_document(path, faults), faults, (*visiting, path)), own]
    return [own]


def _merged(lineage: list[dict[str, Node]]) -> dict[str, Node]:
    sections: dict[str, Node] = {}
    for own in lineage:
        merged = {key: _merge(sections.get(key), node, _MERGED_DEPTH.get(key, 0)) for key, node in own.items()}
        sections = without_nulls(sections | merged)
    return sections


def _merge(old: Node | None, new: Node, depth: int) -> Node:
    if not (depth and old and isinstance(old.value, dict) and isinstance(new.value, dict)):
        return new
    merged = {key: _merge(old.value.get(key), node, depth - 1) for key, node in new.value.items()}
    return replace(new, value=old.value | merged)


def _fill_types(node: Node, scope: Scope) -> Node:
    """Computes `type` once for each value of `layer`."""
    if not isinstance(run := node.value, dict) or run.keys() != {"type", "count"}:
        return scope.fill(node)
    with scope.faults.prerequisite():
        filled = scope.fill(run["count"])
    count = filled.plain()
    if isinstance(count, bool) or count not in range(1, MAX_LAYERS + 1):
        message = f"`count` must be a whole number from 1 to {MAX_LAYERS:,}, not {show(count)}"
        raise scope.faults.fatal(filled.place, message)
    types = []
    for layer in range(int(count)):
        with scope.faults.prerequisite():
            types.append(scope.binding({"layer": Traced(layer)}).fill(run["type"]))
    return replace(node, value=types, reads=filled.reads)


def _fill_definitions(definitions: dict[str, Node], spec: dict[str, Node], scope: Scope) -> dict[str, Node]:
    """Those that the spec's ops lead to, with their fields' defaults computed."""
    filled: dict[str, Node] = {}
    pending = [spec[key] for key in ("input", "ops", "layer_types", "output") if key in spec]
    while pending:
        for name in (kinds_in(pending.pop()) & definitions.keys()) - filled.keys():
            entries = definitions[name].entries(scope.faults)
            if "fields" in entries:
                entries["fields"] = scope.fill(entries["fields"])
            filled[name] = replace(definitions[name], value=entries)
            pending.append(filled[name])
    return {name: filled[name] for name in definitions if name in filled}
