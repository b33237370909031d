"""Keras 0.3 to 1.2: from a config and an HDF5 file, the objects that a pickle would hold.

Keras usually saved a model as weights in HDF5 and an architecture in JSON or YAML.
`config_files.py` finds and parses the architecture, `configs.py` builds inert layers from it, and
`weights.py` gives them their arrays. The result looks like a pickled Keras model, so one forward
pass (`legacy/forward/keras/`) serves both kinds of file.
"""
