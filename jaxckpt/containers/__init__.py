"""The kinds of file that several formats are built on: zip, npy, HDF5, Zarr, MessagePack, JSON.

Each module reads one kind without trusting it, and gives its arrays as `Lazy` ones, which are read
only when they are asked for. None knows what the arrays mean: that is for a module of `formats/`.
`signatures.py` tells the kinds apart by their first bytes, and `folders.py` accounts for every
entry of a folder.
"""
