"""Models of pylearn2.

Importing this package registers the rules for MLPs (`mlp.py`), convolutional layers (`images.py`),
and autoencoders and RBMs (`unsupervised.py`). Layers declare the layout of a batch as a *space*,
and `spaces.py` converts a batch from one to another.
"""

from jaxckpt.legacy.forward.pylearn2 import images, mlp, unsupervised
