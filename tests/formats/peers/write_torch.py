"""Write files with the real PyTorch, and beside them the values that PyTorch itself reports.

python write_torch.py FOLDER
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import torch


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(8, 4)
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        self.head = torch.nn.Linear(4, 8, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("cache", torch.ones(2), persistent=False)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


def views():
    base = torch.randn(4, 6, 8)
    spiral = torch.randn(3, dtype=torch.complex64)
    return {
        "base": base,
        "transposed": base[1].T,
        "permuted": base.permute(2, 0, 1),
        "strided": base[1::2, ::3, 1:7:2],
        "diagonal": base[0].diagonal(),
        "expanded": base[2, :1].expand(4, 8),
        "windows": base.flatten()[:10].unfold(0, 4, 2),
        "channels_last": torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last),
        "element": base[3, 5, 7],
        "empty": base[:0],
        "conjugate": spiral.conj(),
        "negative": spiral.clone().conj().imag,
        "parameter": torch.nn.Parameter(torch.randn(2)),
    }


def typed(names):
    return {name: (torch.rand(2, 3) * 9).to(getattr(torch, name)) for name in names.split()}


def described(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = torch.tensor(plain.flatten().tolist(), dtype=plain.dtype).view(torch.uint8)
    return [
        str(tensor.dtype).removeprefix("torch."),
        list(tensor.shape),
        bytes(data.tolist()).hex(),
    ]


def main(folder):
    torch.manual_seed(0)
    model = Tied()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.125)
    model(torch.arange(8)).square().sum().backward()
    optimizer.step()
    old = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
    tensors = {**model.state_dict(), **views(), **typed(old)}
    newer = typed("uint16 uint32 uint64 float8_e4m3fn float8_e5m2")
    torch.save({**tensors, **newer}, folder / "tensors.pt")
    torch.save(tensors, folder / "before_zip.pt", _use_new_zipfile_serialization=False)
    torch.save(model, folder / "module.pt")
    training = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "epoch": 3,
        "best": np.float64(0.25),
        "counts": np.arange(3, dtype="i2"),
        "options": argparse.Namespace(name="café", size=torch.Size([2, 3])),
        "sparse": torch.eye(2).to_sparse(),
    }
    torch.save(training, folder / "training.pt", pickle_protocol=4)
    expected = {
        "tensors": {name: described(tensor) for name, tensor in tensors.items()},
        "newer": {name: described(tensor) for name, tensor in newer.items()},
        "model": list(model.state_dict()),
        "exp_avg": described(optimizer.state_dict()["state"][0]["exp_avg"]),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
