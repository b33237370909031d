"""The layers of a legacy file: compression, archives, npy, HDF5 and pickles."""
