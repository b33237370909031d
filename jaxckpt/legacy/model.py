"""A legacy model, as plain data."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxckpt.errors import CheckpointError
from jaxckpt.legacy.arrays.model_file import ModelFile
from jaxckpt.legacy.arrays.roles import Finding, parameter_rows, parameter_values
from jaxckpt.legacy.signatures import Output
from jaxckpt.text import count, printable, titled_html, titled_text

Table = tuple[str, Sequence[str], Sequence[Sequence[str]]]
"""A title, a header and rows."""

_ROWS = 20
_OUTPUTS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What `legacy.load` found in a file. Its leaves are NumPy arrays.

    Attributes:
        params: All that inference needs: the library's parameters and running statistics.
        trainable: A tree like `params`, of bools.
        state: Every other variable: optimiser slots, step counts, random state.
        names: The name in the file, or None, for the path of each parameter; and the names of the
            state that has one.
        history: Training curves by name. Each has a list `value`, and lists `epoch`, `batch`,
            `example`, `time` or `step` where the file has them.
        library: The library that wrote the file, or `numpy` if nothing in it tells.
        report: What became of each array in the file, and why.
    """

    params: Any
    trainable: Any
    state: Any
    names: dict[str, str | None]
    history: dict[str, dict[str, list[float]]]
    library: str
    report: tuple[Finding, ...]
    _file: ModelFile = field(kw_only=True)

    def apply(self, params: Any, *inputs: Any, key: Any = None) -> Any:
        """Run the stored architecture in inference mode, as a pure JAX function.

        Args:
            params: A tree like `.params`.
            *inputs: What the model took in its own library, with the same axes.
            key: A PRNG key, for a graph that samples.

        Raises:
            UnsupportedError: The file stores no architecture, or has an unknown layer.

        Examples:
            >>> model = jaxckpt.legacy.load("examples/data/pylearn2_mlp_gpu.pkl")
            >>> model.apply(model.params, np.ones((5, 12), "float32")).shape
            (5, 4)
        """
        from jaxckpt.legacy import forward

        return forward.apply(self._file, params, *inputs, key=key)

    def function(
        self, outputs: str | Sequence[str], inputs: str | Sequence[str] | None = None
    ) -> Callable[..., Any]:
        """Return a stored symbolic graph as a pure JAX function of `(params, *inputs, key=None)`.

        Args:
            outputs: The attribute path or the name of an expression, a compiled function or a
                layer, or a list of them. `outputs` lists some.
            inputs: The paths of the variables to feed. The default is the graph's free variables.

        Raises:
            UnsupportedError: The graph has an unknown op.

        Examples:
            >>> net = jaxckpt.legacy.load("examples/data/theano_graph_gpu.pkl")
            >>> hidden = net.function("hidden/output")
            >>> len(hidden(net.params, np.ones((2, 10), "float32")))
            2
        """
        from jaxckpt.legacy import forward

        return forward.function(self._file, outputs, inputs)

    @property
    def outputs(self) -> tuple[Output, ...]:
        """What can be run, with the likeliest prediction first."""
        from jaxckpt.legacy.forward.outputs import outputs_of

        return outputs_of(self._file)

    def _abilities(self) -> list[Table]:
        """Return the tables of its layers and of its first outputs, where it has any."""
        from jaxckpt.legacy.forward.outputs import layers_of

        try:
            layers = layers_of(self._file)
            outputs = self.outputs
            rows = []
            for output in outputs[:_OUTPUTS]:
                inputs = ", ".join(map(str, output.inputs))
                missing = output.missing
                note = f"missing: {', '.join(missing)}" if missing else ""
                rows.append((repr(output.path), output.name, inputs, note))
        except CheckpointError as error:
            return [(f"It cannot be run. {error}", (), [])]
        more = f", of {len(outputs):,}" if len(outputs) > _OUTPUTS else ""
        tables: list[Table] = [
            (count(len(layers), "layer"), ("name", "class", "activation"), layers),
            (
                f"Outputs for model.function(PATH){more}",
                ("path", "name", "inputs", "missing"),
                rows,
            ),
        ]
        return [table for table in tables if table[2]]

    def _tables(self) -> list[Table]:
        header = "parameter", "array", "name in the file"
        return [(self._title(), header, parameter_rows(self.report)), *self._abilities()]

    def __repr__(self) -> str:
        return "\n".join(titled_text(title, rows, _ROWS) for title, _, rows in self._tables())

    def _repr_html_(self) -> str:
        return "".join(titled_html(*table, _ROWS) for table in self._tables())

    def _title(self) -> str:
        roles = Counter(finding.role for finding in self.report)
        return (
            f"{printable(self.library)} model: {count(roles['parameter'], 'parameter')} "
            f"({parameter_values(self.report)}), {roles['state']:,} in .state, "
            f"{roles['left out']:,} left out, {count(len(self.history), 'curve')}"
        )
