"""Models that Theano, pylearn2, Lasagne, Blocks, Chainer, Keras 0 and 1, sknn and cudamat saved.

None of these libraries is needed, and no code from a file is run. `load` finds the arrays in a
file, works out which library wrote it, and returns a `Model` with the parameters as a pytree.
`Model.apply` and `Model.function` rebuild the forward pass in JAX from the stored architecture.
`objects` gives the contents of a file without interpreting them, and `rewrite` converts a pickle
between GPU and CPU for the library that wrote it.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
