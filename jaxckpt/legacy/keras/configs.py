"""A config of Keras 0 or 1 as inert objects, with the attributes that its pickled layers have."""

from typing import Any

from jaxckpt.errors import UnsupportedError
from jaxckpt.limits import NODES
from jaxckpt.pickles import Global, Instance

_FUNCTIONS = ("activation", "inner_activation")
_PARTS = ("layers", "nodes", "layer", "input_layers", "output_layers")
_NODES_PER_LAYER = 100


class Builder:
    """Makes the objects of one config. Layers of one name in one model are one object."""

    def __init__(self) -> None:
        self._nodes = 0

    def model(self, config: Any) -> Instance:
        """Return the model of what `to_json` or `get_config` gave."""
        if isinstance(config, list):
            config = {"class_name": "Sequential", "config": config}
        elif "input_layers" in config:
            config = {"class_name": "Model", "config": config}
        return self._layer(config, {})

    def _layer(self, described: dict[str, Any], known: dict[str, Instance]) -> Instance:
        self._count(_NODES_PER_LAYER)
        if "class_name" in described:
            kind = described["class_name"]
            config = described["config"]
        else:  # Keras 0 calls the class `name`.
            kind = described["name"]
            known = {}
            config = described | {"name": described.get("custom_name")}
        if isinstance(config, list):
            config = {"layers": config, "name": described.get("name")}
        name = config.get("name")
        if name and name in known:
            return known[name]
        state = {key: self._setting(value) for key, value in config.items() if key not in _PARTS}
        state |= {
            key: Global("keras.activations", state[key])
            for key in _FUNCTIONS
            if isinstance(state.get(key), str)
        }
        if "input_layers" in config:
            state |= self._functional(config)
        elif "layers" in config:
            state["layers"] = [self._layer(layer, known) for layer in config["layers"]]
        elif "node_config" in config:
            nodes = config["nodes"]
            state["nodes"] = {
                layer["name"]: self._layer(nodes[layer["name"]], {})
                for layer in config["node_config"]
            }
        elif kind == "Bidirectional":
            forward, backward = (self._layer(config["layer"], {}) for _ in range(2))
            backward.state["go_backwards"] = not forward.get("go_backwards")
            for side, layer in ("forward", forward), ("backward", backward):
                layer.state["name"] = f"{side}_{layer.get('name')}"
                state[f"{side}_layer"] = layer
        elif "layer" in config:
            state["layer"] = self._layer(config["layer"], {})
        if config.get("mode_type", "raw") != "raw":
            state["mode"] = Global(
                "keras.merge_modes",
                config["mode"] if config["mode_type"] == "function" else "lambda",
            )
        if not isinstance(kind, str):
            raise UnsupportedError("a layer has no class")
        layer = Instance(Global("keras.layers", kind), how="new", state=state)
        return known.setdefault(name, layer) if name else layer

    def _count(self, nodes: int) -> None:
        """YAML can make a config of any size out of references."""
        self._nodes += nodes
        NODES.check(self._nodes, "Keras' config")

    def _setting(self, value: Any) -> Any:
        if isinstance(value, list | tuple | dict):
            self._count(len(value))
        if isinstance(value, dict):
            return {key: self._setting(item) for key, item in value.items()}
        return list(map(self._setting, value)) if isinstance(value, list | tuple) else value

    def _functional(self, config: dict[str, Any]) -> dict[str, Any]:
        layers = {layer["name"]: self._layer(layer, {}) for layer in config["layers"]}
        for described in config["layers"]:
            layer = layers[described["name"]]
            # Keras numbers the calls of each layer. For a nested model, call 0 is the one that
            # built it, which the outer config omits, so an empty call keeps the numbers right.
            listed = described["inbound_nodes"]
            calls = [[], *listed] if "layers" in layer or not listed else listed
            layer.state["inbound_nodes"] = [_node(call, layers) for call in calls]
        state: dict[str, Any] = {"layers": list(layers.values())}
        for side in ("input_layers", "output_layers"):
            state[side] = [layers[name] for name, _, _ in config[side]]
            state[f"{side}_node_indices"] = [call for _, call, _ in config[side]]
            state[f"{side}_tensor_indices"] = [tensor for _, _, tensor in config[side]]
        return state


def _node(call: list[Any], layers: dict[str, Instance]) -> Instance:
    state = {
        "inbound_layers": [layers[name] for name, _, _ in call],
        "node_indices": [node for _, node, _ in call],
        "tensor_indices": [tensor for _, _, tensor in call],
    }
    return Instance(Global("keras.engine.topology", "Node"), how="new", state=state)
