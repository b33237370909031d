"""A Hugging Face model folder: which file holds the model, and what the rest of the folder says.

`choose` picks the file or index that `from_pretrained` would load. `known_as` explains the entries
that are then not read, such as an optimiser's state or the same model in another format.
`quantisation_scheme` tells from `config.json` whether the weights are quantised.
"""

import contextlib
import re
from collections.abc import Iterable

from jaxckpt.containers.json_files import leads_outside, outside, read_json
from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError
from jaxckpt.stores import Store
from jaxckpt.stores.listing import Folder
from jaxckpt.text import printable, some

_USUAL = (
    "model.safetensors", "pytorch_model.bin", "flax_model.msgpack",
    "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin",
    "diffusion_flax_model.msgpack", "adapter_model.safetensors", "adapter_model.bin",
    "model.weights.h5", "model.weights.json",
)  # fmt: skip
"""The names that transformers, diffusers, PEFT and Keras look for, in their order."""
# A file of weights, one part of it, or its index. A variant such as `.fp16` may stand in any of
# three places, which are the groups `late`, `before` and `after`.
_NAME = re.compile(
    r"(?P<stem>.+?)(?P<part>-\d+-of-\d+|_\d{5}(?=\.weights))?(?P<late>\.\w+)?"
    r"(?P<suffix>\.(?:safetensors|bin|msgpack|pt|pth|ckpt|eqx|keras)|(?<=\.weights)\.(?:h5|json))"
    r"(?P<index>(?P<before>\.\w+)??\.index(?P<after>\.\w+)?\.json)?"
)
_OUR_OWN = "manifest.msgpack"
_TRAINING = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|training_args|random_states)[\w-]*\..*"
)
_OTHER_FORMS = re.compile(
    r"((diffusion_)?(pytorch_|flax_|tf_|rust_)?model)[.-].*|.*\.(onnx|gguf|tflite|ot|mlmodel)"
    r"|onnx|openvino|coreml|original"
)


def model_of(name: str) -> str | None:
    """Return the name that a file of weights, a part or an index would have as one whole file."""
    if name.startswith("."):
        return None
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    variant = match["late"] or match["before"] or match["after"] or ""
    return f"{match['stem']}{variant}{match['suffix'].replace('.json', '.h5')}"


def choose(folder: Folder) -> str | None:
    """Return the file or index to open, or refuse a folder that leaves a choice."""
    models: dict[str, list[str]] = {}
    for name in sorted(folder.entries):
        if name == _OUR_OWN or folder.entries[name].is_folder:
            continue
        model = model_of(name)
        if model:
            models.setdefault(model, []).append(name)
    if models:
        named = _named_by_config(folder)
        if named:
            return named
    usual = [[name] for name in _USUAL if name in models]
    variants = ([name for name in models if _is_variant(name, of)] for of in _USUAL)
    others = [name for name in models if not _TRAINING.fullmatch(name)]
    safe = [name for name in models if name.endswith(".safetensors")]
    # The first group that is not empty wins.
    candidates = next(filter(None, [*usual, *variants, safe, others]), [])
    if len(candidates) > 1:
        raise UnsupportedError(
            f"{printable(folder)} holds several models ({some(candidates, 5)}). Give the path of "
            "one."
        )
    return _entry_of(folder, models[candidates[0]]) if candidates else None


def _is_variant(name: str, usual: str) -> bool:
    stem, _, suffix = usual.rpartition(".")
    return re.fullmatch(rf"{re.escape(stem)}\.\w+\.{suffix}", name) is not None


def _named_by_config(folder: Folder) -> str | None:
    name = None
    with contextlib.suppress(CorruptError, AttributeError):  # Then no loader takes a name from it.
        if folder.has_file("config.json"):
            name = read_json(folder.store.child("config.json")).get("transformers_weights")
    if type(name) is str and (leads_outside(name) or not name.isprintable()):
        raise outside(folder.store.child("config.json"), name)
    return name if type(name) is str else None


def _entry_of(folder: Folder, names: list[str]) -> str:
    """Return a model's single file, or else its index."""
    matches = map(_NAME.fullmatch, names)
    whole = [match.string for match in matches if match and not match["part"]]
    if not whole:
        raise CorruptError(
            f"{printable(folder)} holds the parts of a split model ({some(names, 2)}) without "
            "their index. Download the .json file that lists them too."
        )
    return min(whole, key=lambda name: name.endswith(".json"))


def known_as(name: str, used: Iterable[str]) -> str | None:
    """Say what an unread entry of a model's folder is, if its name shows that it is no loss.

    `used` has the names of the files that were read.
    """
    stems = {(model_of(file) or file).partition(".")[0] for file in used}
    is_adapter = any(stem.startswith("adapter_") for stem in stems)
    if _TRAINING.fullmatch(name):
        return "the state of its training"
    is_twin = (model_of(name) or "").partition(".")[0] in stems
    is_usual = not is_adapter and _OTHER_FORMS.fullmatch(name)
    return "the model in another form" if is_twin or is_usual else None


def quantisation_scheme(folder: Store) -> str | None:
    """Return the scheme that a model's config names, if it has a config that names one."""
    config = None
    # The weights are sound without their config, and their names show most schemes too.
    with contextlib.suppress(OSError, CheckpointError):
        config = read_json(folder.child("config.json"))
    if not isinstance(config, dict):
        return None
    # A model of several components may have the settings in just one component's section.
    for part in (config, *config.values()):
        settings = part.get("quantization_config") if isinstance(part, dict) else None
        if isinstance(settings, dict) and isinstance(settings.get("quant_method"), str):
            return settings["quant_method"][:40]
    return None
