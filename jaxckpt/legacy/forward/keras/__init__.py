"""Models of Keras 0.3 to 1.2.

`models.py` runs a model's layers in order, and passes masks from one to the next. Importing this
package registers the rules for the layers, which are in `layers.py`, `images.py` and
`recurrent.py`. A model that was saved as a config and weights is first given the form of a pickled
one, by `legacy/keras/`.
"""

from jaxckpt.legacy.forward.keras import images, layers, models, recurrent
