"""Old models as pure JAX functions, rebuilt from the architecture that their files store.

A *rule* is a JAX function that computes what one old class computed. Each library has a package
or module of rules here, which adds them to `registry.py` on import. A rule gets its layer as a
`Stored` object (`stored.py`), whose weights come from the caller's `params` and whose sublayers
can be called, which runs their rules in turn. `parts.py` finds the model, layer or graph that the
user asks for, and returns it as a function that JAX can trace.
"""

from jaxckpt.legacy.forward import chainer, estimators, keras, lasagne, pylearn2, theano
from jaxckpt.legacy.forward.parts import apply, function
from jaxckpt.legacy.forward.registry import register_layer, register_op
