"""Write, with the real PyTorch, files that are refused, and then do as each refusal says.

python write_torch.py FOLDER

The folder must hold `ours.safetensors`, which PyTorch reads.
"""

import os
import sys
import warnings

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import _shard_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

W = torch.arange(6.0).reshape(2, 3)


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(W.clone())

    def forward(self, x):
        return (self.w * x).sum()


def write(name, refused, cured):
    torch.save({"w": refused}, f"{name}.pt")
    torch.save({"w": cured}, f"{name}-cured")


def on_one_process():
    quantized = torch.quantize_per_tensor(W, 0.5, 0, torch.qint8)
    write("quantized", quantized, quantized.dequantize())
    write("sparse", W.to_sparse(), W.to_sparse().to_dense())
    nested = torch.nested.nested_tensor(list(W))
    write("nested", nested, nested.unbind())
    model = Scale()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    model(W).backward()
    optimizer.step()
    torch.save({"w": W, "state": dict(optimizer.state)}, "keyed.pt")
    torch.save(optimizer.state_dict(), "keyed-cured")
    with open("exported.pt", "wb") as file:
        torch.export.save(torch.export.export(model, (W,)), file)
    with open("exported.pt", "rb") as file:
        torch.save(torch.export.load(file).state_dict, "exported-cured")
    torch.save({"w": W}, "protocol.pt", pickle_protocol=0)
    torch.save({"w": W}, "protocol-cured")
    torch.save(safetensors.torch.load_file("ours.safetensors"), "ours.pt")


def on_each_of_two(rank):
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore("meeting", 2), rank=rank, world_size=2)
    rows = distribute_tensor(W, init_device_mesh("cpu", (2,)), [Shard(0)])
    whole = rows.full_tensor()
    sharded = _shard_tensor(W, ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]))
    if rank == 0:
        write("gathered", rows, whole)
        torch.save({"w": rows}, "distributed.pt")
        torch.save({"w": sharded}, "sharded.pt")
    dcp.save({"w": rows}, checkpoint_id="distributed-cured")
    dcp.save({"w": sharded}, checkpoint_id="sharded-cured")
    writer = dcp.HuggingFaceStorageWriter
    dcp.save({"w": rows}, storage_writer=writer("ranks-cured", save_distributed=True))
    dist.destroy_process_group()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.chdir(sys.argv[1])
    on_one_process()
    torch.multiprocessing.start_processes(on_each_of_two, nprocs=2, start_method="fork")
