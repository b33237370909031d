"""Symbolic graphs of Theano, Aesara and PyTensor.

A stored graph is made of variables, and of nodes that apply an op to some of them. `function.py`
matches the caller's arguments to a graph's inputs, and `graph.py` evaluates its nodes in order,
each by the rule for its op. Importing this package registers the rules, which are in the modules
named below. `input_shapes.py` infers the shapes of the inputs without running the graph.
"""

from jaxckpt.legacy.forward.theano import (
    algebra,
    elementwise,
    images,
    indexing,
    reductions,
    sampling,
    scan,
    shapes,
)
