"""Lasagne's layers, on their own or inside a nolearn `NeuralNet`."""

import re
from collections import Counter

from jaxckpt import pickles
from jaxckpt.legacy.adapters.history import IN_HISTORY, Curves, from_rows
from jaxckpt.legacy.arrays import graphs
from jaxckpt.legacy.arrays.inventory import Inventory
from jaxckpt.legacy.arrays.object_paths import Keys, Visit, clean
from jaxckpt.legacy.arrays.variables import as_variable
from jaxckpt.pickles import Inert, Instance

_LINKS = ("input_layer", "input_layers", "input_to_hidden", "hidden_to_hidden")


def library(inventory: Inventory) -> str | None:
    """Recognise an object of Lasagne's. A class alone, as in a list of settings, does not count."""
    return "lasagne" if "lasagne" in inventory.packages else None


def adapt(inventory: Inventory) -> Curves:
    """Name parameters by their layer, as in `conv1/W`, or `dense_0/W` if it has no name."""
    visits = {id(node): visit for visit, node in inventory.objects() if _is_layer(node)}
    paths: dict[int, Keys] = {}
    networks = _networks(visits)
    for network in networks:
        prefix = _prefix(network, visits, inventory, alone=len(networks) == 1)
        for layer, name in _names(network, visits):
            paths[id(visits[id(layer)])] = path = (*prefix, name)
            for visit, key in _claim(layer, inventory):
                paths.setdefault(id(visit), (*path, key))
    inventory.closed = any(found.role == "parameter" for found in inventory.found)
    inventory.rename(lambda visit: paths.get(id(visit)))
    rank = {key: index for index, key in enumerate(paths)}
    inventory.found.sort(key=lambda found: rank.get(id(found.visit), len(rank)))
    return _history(inventory)


def _is_layer(node: Instance) -> bool:
    if any(f"input_layer{s}" in node and f"input_shape{s}" in node for s in ("", "s")):
        return True
    if node.module.startswith("lasagne") and any(link in node for link in _LINKS):
        return True
    return node.module.startswith("lasagne.layers") and "input_var" in node


def _inputs(layer: Instance, visits: dict[int, Visit]) -> list[Instance]:
    nodes = []
    for link in _LINKS:
        linked = layer.get(link)
        if type(linked) in (list, tuple):
            nodes.extend(linked)
        else:
            nodes.append(linked)
    return [node for node in nodes if id(node) in visits]


def _networks(visits: dict[int, Visit]) -> list[list[Instance]]:
    """Return each group of connected layers, every layer after its inputs."""
    inputs = {key: _inputs(visit.node, visits) for key, visit in visits.items()}
    neighbours = {key: [id(node) for node in nodes] for key, nodes in inputs.items()}
    for key, nodes in inputs.items():
        for node in nodes:
            neighbours[id(node)].append(key)
    group: dict[int, int] = {}
    for first in visits:
        pending = [first]
        for key in pending:
            if key not in group:
                group[key] = first
                pending += neighbours[key]
    networks: dict[int, list[Instance]] = {first: [] for first in group.values()}
    entered: set[int] = set()
    stack = [(visit.node, False) for visit in reversed(visits.values())]
    while stack:
        layer, inputs_are_done = stack.pop()
        if inputs_are_done:
            networks[group[id(layer)]].append(layer)
        elif id(layer) not in entered:
            entered.add(id(layer))
            stack += [(layer, True), *((node, False) for node in reversed(inputs[id(layer)]))]
    return list(networks.values())


def _prefix(
    network: list[Instance], visits: dict[int, Visit], inventory: Inventory, alone: bool
) -> Keys:
    """Return what sets a network apart from the others in the file."""
    nearest = min((visits[id(layer)] for layer in network), key=lambda visit: visit.depth)
    if alone:
        return nearest.keys[:1] if inventory.file.several else ()
    siblings = sum(visits[id(layer)].parent is nearest.parent for layer in network)
    keys = nearest.keys[:-1] if siblings > 1 else nearest.keys
    return tuple(key for key in keys if key != "layers_")


def _names(network: list[Instance], visits: dict[int, Visit]) -> list[tuple[Instance, str]]:
    named = []
    kinds: Counter[str] = Counter()
    taken: Counter[str] = Counter()
    for layer in network:
        visit = visits[id(layer)]
        name = pickles.as_text(layer.get("name"))
        in_dict = visit.parent is not None and pickles.as_dict(visit.parent.node) is not None
        if not name and in_dict and isinstance(visit.key, str):
            name = visit.key
        if not name:
            kind = re.sub("(DNN|MM|CC)?Layer$", "", layer.class_name).lower() or "layer"
            name = f"{kind}_{kinds[kind]}"
            kinds[kind] += 1
        named.append((layer, clean(f"{name}_{taken[name]}" if taken[name] else name)))
        taken[name] += 1
    return named


def _claim(layer: Instance, inventory: Inventory) -> list[tuple[Visit, str]]:
    """Claim a layer's parameters, and return the key of each."""
    keys = {id(node): key for key, node in layer.attrs.items() if isinstance(key, str)}
    claimed = []
    for expression, tags in _tagged(layer).items():
        trainable = "trainable" in map(pickles.as_text, pickles.as_list(tags) or ())
        for variable in graphs.shared_inputs([expression], set()):
            found = inventory.find(variable.node)
            if found:
                found.claim("parameter", "a parameter of a layer", trainable=trainable)
                key = keys.get(id(variable.node)) or keys.get(id(expression))
                claimed.append((found.visit, clean(key or (found.name or "param").split(".")[-1])))
    return claimed


def _tagged(layer: Instance) -> dict[Inert, Inert]:
    """Return a layer's parameters with their tags. Before release 0.1, layers kept no such dict."""
    tagged = pickles.as_dict(layer.get("params"))
    if tagged is not None:
        return tagged
    return {node: ["trainable"] for node in layer.attrs.values() if as_variable(node)}


def _history(inventory: Inventory) -> Curves:
    for found, _ in inventory.under(lambda visit: visit.key == "train_history_"):
        found.claim("left out", IN_HISTORY)
    for found, _ in inventory.under(
        lambda visit: visit.key in ("train_iter_", "update_learning_rate")
    ):
        found.claim("state", "used in training only")
    nets = [(visit, node) for visit, node in inventory.objects() if "train_history_" in node]
    history: Curves = {}
    for visit, net in nets:
        rows = map(pickles.as_dict, pickles.as_list(net["train_history_"]) or ())
        history |= from_rows(filter(None, rows), {"epoch": "epoch"}, visit.keys if nets[1:] else ())
    return history
