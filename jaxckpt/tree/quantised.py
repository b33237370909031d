"""Find the codes and scales of a quantised model, which mean nothing apart or in another dtype.

A quantised layer stores its matrix as "codes", which are small integers or 8-bit floats, and as
"scales", which turn the codes back into weights. Zero points and the like count as scales here. No
format marks these arrays, so they are recognised by their dtypes and by the names that the common
libraries give them. A restore uses this to refuse a cast that would ruin them.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from jaxckpt.errors import MismatchError
from jaxckpt.text import count, printable, some
from jaxckpt.tree.dtypes import DType, is_floating, is_numeric
from jaxckpt.tree.outline import Outline, leaves
from jaxckpt.tree.paths import KeyPath, format_path, key_text, label

_CODES = re.compile(r"q?weight|kernel|embedding|w|w_q|qvalue|_data|weight_packed")
"""The usual names of a layer's matrix."""
_SCALE_WORD = r"(global_)?scaler?s?(_inv|_2)?|q?zeros?|zero_points?"
_SCALE = re.compile(
    rf"(weight_|_)?({_SCALE_WORD})(/\d+)?|scale_weight|(nested_)?(absmax|quant_map)|scb|biases"
)
"""The names that the scales of a layer's one matrix have."""
_SCHEMES = {
    "absmax": "bitsandbytes",
    "scb": "bitsandbytes",
    "g_idx": "gptq",
    "qweight": "gptq or awq",
    "weight_packed": "compressed-tensors",
    "weight_scale_2": "modelopt nvfp4",
}
"""A name that shows the scheme of a model that has no config to name it."""
_BOXES = ("value", "raw_value")
"""The keys under which an NNX Variable or a linen box holds its array."""
_WHY = "A code is no weight until it is multiplied by its exact scale."
_OR_PLAIN = "or use a copy of the model that is not quantised."


@dataclass(frozen=True)
class Quantisation:
    """The quantised part of a tree.

    Attributes:
        scheme: Its name, for people.
        codes: The numbers of the arrays that hold a code for each weight.
        scales: Those of the arrays that turn the codes into weights.
    """

    scheme: str
    codes: frozenset[int]
    scales: frozenset[int]

    def __contains__(self, array: object) -> bool:
        return array in self.codes or array in self.scales


def may_be_quantised(outline: Outline) -> bool:
    """Tell quickly whether a tree has any matrix that could hold codes."""
    dtypes = {spec.dtype for spec in outline.arrays if len(spec.shape) > 1 and not spec.prng}
    return any(map(_can_hold_codes, dtypes))


def find_quantisation(outline: Outline, declared: str | None) -> Quantisation | None:
    """Return the codes that have scales beside them, or None if there are none.

    `declared` is the scheme that the model's config names, if any. With one, a matrix of a usual
    name counts as codes even if no scales are found.
    """
    layers = _arrays_by_layer(outline)
    codes: set[int] = set()
    scales: set[int] = set()
    nearby_names: set[str] = set()
    for layer, arrays in layers.items():
        for name, array in arrays.items():
            spec = outline.arrays[array]
            if len(spec.shape) < 2 or not _can_hold_codes(spec.dtype) or _SCALE.fullmatch(name):
                continue
            # bitsandbytes keeps the scales of `weight` below that name, and all others beside it.
            nearby = arrays | layers.get((*layer, name), {})
            its_scales = [
                nearby[other] for other in nearby if _is_scale_of(other, name, spec.dtype)
            ]
            if is_floating(spec.dtype):
                # A "scale" in the same 8-bit dtype belongs to a plain layer that was cast whole.
                its_scales = [
                    scale for scale in its_scales if outline.arrays[scale].dtype != spec.dtype
                ]
            if its_scales or (declared and _CODES.fullmatch(name)):
                codes.add(array)
                scales.update(its_scales)
                nearby_names.update(nearby)
    if not codes:
        return None
    scheme = declared or _scheme(nearby_names, outline.arrays[min(codes)].dtype)
    return Quantisation(scheme, frozenset(codes), frozenset(scales))


def _arrays_by_layer(outline: Outline) -> dict[tuple[str, ...], dict[str, int]]:
    """Return the number of each array, by the `levels` above it and then by its own name."""
    layers: dict[tuple[str, ...], dict[str, int]] = defaultdict(dict)
    for path, leaf in leaves(outline.root):
        if type(leaf) is int and path:
            *layer, name = levels(path)
            if name.isdecimal() and layer:  # AQT keeps its scales in a list.
                name = f"{layer.pop()}/{name}"
            layers[tuple(layer)][name] = leaf
    return layers


def levels(path: KeyPath) -> tuple[str, ...]:
    """Return a path in one form, whether it is flat or nested, and its array boxed or bare."""
    names = re.split(r"[./]", ".".join(map(key_text, path)).lower())
    if len(names) > 1 and names[-1] in _BOXES:
        names.pop()
    return tuple(names)


def _can_hold_codes(dtype: DType) -> bool:
    if not is_numeric(dtype):
        return False
    if is_floating(dtype):
        return dtype.itemsize == 1
    # GPTQ and AWQ pack several codes into each 32-bit integer.
    return jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize in (1, 4)


def _is_scale_of(other: str, name: str, dtype: DType) -> bool:
    """Tell whether the array called `other` holds scales for the matrix `name` of some dtype."""
    if name.endswith("_blocks"):  # This is how MXFP4 names its codes.
        return dtype == "uint8" and other == f"{name.removesuffix('_blocks')}_scales"
    is_usual = _CODES.fullmatch(name) is not None
    if is_usual and _SCALE.fullmatch(other):
        return True
    # Under an unusual name, other integers are as likely to be pictures or tokens.
    may_be_codes = is_usual or is_floating(dtype) or dtype.name in ("int8", "int4")
    return may_be_codes and re.fullmatch(rf"{re.escape(name)}_({_SCALE_WORD})", other) is not None


def _scheme(names: set[str], dtype: DType) -> str:
    """Guess the name of a scheme from the names of the arrays, and the dtype of the codes."""
    for name, scheme in _SCHEMES.items():
        if name in names:
            return scheme
    if any(name.endswith("_blocks") for name in names):
        return "mxfp4"
    return "fp8" if dtype.name.startswith("float8") else dtype.name


def summary(quantisation: Quantisation) -> str:
    """Return what a listing says of a quantised model."""
    codes = count(len(quantisation.codes), "array holds", "arrays hold")
    scheme = printable(quantisation.scheme)
    return f"{scheme}; {codes} codes, which are no weights without their scales"


def cast_refusal(quantisation: Quantisation, paths: Sequence[KeyPath]) -> MismatchError:
    """Return the error for a cast of some codes or scales."""
    scheme = printable(quantisation.scheme)
    return MismatchError(
        f"it is quantised ({scheme}), and dtype would cast codes or scales: "
        f"{some(list(map(label, paths)), 3)}. {_WHY} Leave out dtype to get both as they are "
        f"stored, {_OR_PLAIN}",
        leaves=tuple(map(format_path, paths)),
    )


def template_advice(quantisation: Quantisation) -> str:
    """Return the advice for a template that does not fit some codes or scales."""
    scheme = printable(quantisation.scheme)
    return (
        f"It is quantised ({scheme}). {_WHY} Give the template both, in the "
        f"shapes and dtypes of jaxckpt.inspect(path).tree, {_OR_PLAIN}"
    )
