"""Models of Chainer and chainer-chemistry.

Importing this package registers the rules for Chainer's links (`links.py`), its functions
(`functions.py`) and the models of chainer-chemistry (`chemistry.py`). An npz or HDF5 file stores
no classes, so `weights.py` infers its links from their arrays.
"""

from jaxckpt.legacy.forward.chainer import chemistry, functions, links
