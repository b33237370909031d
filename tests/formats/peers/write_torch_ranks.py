"""Write, with the real PyTorch, each form of a distributed checkpoint, and files with rare options.

python write_torch_ranks.py FOLDER

It needs zstandard too.
"""

import os
import sys
import tempfile
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.testing._internal.distributed.checkpoint_utils import Rot13Example

W = torch.arange(30.0).reshape(5, 6)
PAIRS = torch.tensor([[0x21, 0x43], [0x65, 0xF7]], dtype=torch.uint8)
RANKS = 3


def four_bits(pairs):
    return pairs.view(torch.float4_e2m1fn_x2)


def rank(number, meeting_file):
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(meeting_file, RANKS)
    dist.init_process_group("gloo", store=store, rank=number, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    model = {
        "rows": distribute_tensor(W, mesh, [Shard(0)]),
        "columns": distribute_tensor(W.bfloat16(), mesh, [Shard(1)]),
        "short": distribute_tensor(W[0, :2], mesh, [Shard(0)]),
        "copied": distribute_tensor(W > 5, mesh, [Replicate()]),
        "scalar": torch.tensor(2.5),
    }
    state = {"model": model, "step": 3}
    own = {"seed": number, "position": torch.tensor([number * 10])}
    dcp.save(state | own, checkpoint_id="no_collectives", use_collectives=False)
    dcp.save(state, storage_writer=dcp.FileSystemWriter("zstd", _extensions=[ZStandard()]))
    form = {"serialization_format": SerializationFormat.SAFETENSORS}
    dcp.save(state, storage_writer=dcp.FileSystemWriter("safetensors", **form))
    files = {name: 1 + (name == "columns") for name in model}
    writer = dcp.HuggingFaceStorageWriter
    dcp.save(model, storage_writer=writer("hub", files, save_distributed=True))
    joining = writer("consolidated", save_distributed=True, enable_consolidation=True)
    dcp.save({"rows": model["rows"]}, storage_writer=joining)
    dcp.save({"rows": model["rows"]}, storage_writer=writer("overwritten"))
    dist.destroy_process_group()


def main():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank, (f"{folder}/meeting",), RANKS)
    dcp.save({"w": W}, storage_writer=dcp.HuggingFaceStorageWriter("hub_whole"))
    dcp.save({"w": W}, storage_writer=dcp.HuggingFaceStorageWriter("hub_1", save_distributed=True))
    dcp.save({"w": W}, storage_writer=dcp.FileSystemWriter("rot13", _extensions=[Rot13Example()]))
    dcp.save({"w": four_bits(PAIRS)}, checkpoint_id="four_bits")
    views = {"w": PAIRS, "turned": PAIRS.T, "one": PAIRS[1, 1]}
    torch.save({name: four_bits(pairs) for name, pairs in views.items()}, "four_bits.pt")
    torch.save({"w": W, "bits": PAIRS.view(torch.bits8)}, "bits.pt")
    for protocol in (0, 1):
        for name, is_zip in [("zip", True), ("before_zip", False)]:
            options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
            torch.save({"w": W, "step": 3}, f"protocol_{protocol}_{name}.pt", **options)
    assert torch.load("protocol_1_before_zip.pt", weights_only=False)["w"].equal(W)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.chdir(sys.argv[1])
    main()
