"""The `.pbtxt` configs of cudamat's models, and the parameters that they call for.

A config is a protobuf message in text form. `schema.py` builds the message classes at run time, so
no generated code is needed. `config.py` reads and writes the files, and `parameters.py` works out
the name, shape and settings of each parameter that a model's config describes.
"""
