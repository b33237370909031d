"""PyTorch's files, read without PyTorch and without unpickling.

`files.py` opens what `torch.save` writes, with `tar.py` for its oldest layout. The pickle in such a
file is read as an inert graph, and `objects.py` turns that into a pytree whose tensors are read
only when they are asked for. `distributed.py` opens the folders of `torch.distributed.checkpoint`,
and `hub_shards.py` the safetensors files that its ranks write for Hugging Face. Both join a
tensor's shards with `shards.py`. `four_bits.py` unpacks 4-bit floats.
"""
