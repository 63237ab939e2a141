"""FSDP2 within each of two replicas, DiLoCo between them, and a checkpoint that any mesh loads.

torchrun --standalone --nproc-per-node 4 examples/fsdp_replicas.py [FOLDER]

With a folder, it goes on from the checkpoint there if there is one, and saves one at the end.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import aggbench
from aggbench.training import AggregatingOptimizer, DistributedState

aggbench.init()
device, shape = aggbench.comm.device(), (2, dist.get_world_size() // 2)
mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(20, 8, bias=False), mesh=mesh["shard"])
spec = "diloco:period=4,outer_momentum=0.3,inner=(qsgd:bits=4,error_feedback=true)"
strategy = aggbench.create(spec, group=mesh["replicate"].get_group())
sgd = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.3)
optimizer = AggregatingOptimizer(sgd, model, strategy)
own = f"replica{mesh['replicate'].get_local_rank()}"  # Their weights differ between exchanges.


def checkpoint():
    weights, moments = get_state_dict(model, sgd)
    return {own: {"model": weights, "sgd": moments}, "strategy": DistributedState(strategy, model)}


folder = Path(sys.argv[1]) if len(sys.argv) > 1 else None
if folder and (folder / ".metadata").exists():
    dcp.load(state := checkpoint(), checkpoint_id=folder)
    set_state_dict(
        model, sgd, model_state_dict=state[own]["model"], optim_state_dict=state[own]["sgd"]
    )

torch.manual_seed(dist.get_rank())
for _ in range(30):
    inputs = torch.randn(32, 20, device=device)
    loss = (model(inputs) - inputs[:, :8]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if folder:
    dcp.save(checkpoint(), checkpoint_id=folder)
if dist.get_rank() == 0:
    print(f"final loss {loss.item():.3g}")
