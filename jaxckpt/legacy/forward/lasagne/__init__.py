"""Networks of Lasagne and nolearn.

Each Lasagne layer refers to the layers that feed it. `network.py` follows these references back
from the outputs, and runs the layers in order. Importing this package registers the rules for
them, which are in `layers.py`, `images.py` and `recurrent.py`.
"""

from jaxckpt.legacy.forward.lasagne import images, layers, recurrent
