"""torchrun --nproc_per_node 2 examples/with_accelerate.py: DiLoCo in a loop of Hugging Face's Accelerate."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

from pcode.distributed import DistributedOptimizer, sum_over_ranks

accelerator = Accelerator(cpu=not torch.cuda.is_available())
torch.manual_seed(0)
inputs = torch.randn(256, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sum(dim=1, keepdim=True)), batch_size=16)

# evaluation_mode only keeps Accelerate from wrapping the model in DistributedDataParallel. It still trains.
model = accelerator.prepare_model(torch.nn.Linear(8, 1), evaluation_mode=True)
diloco = DistributedOptimizer(torch.optim.AdamW(model.parameters(), lr=0.005), "diloco", local_steps=4, model=model)
optimizer, loader = accelerator.prepare(diloco, loader)

for _ in range(30):
    for x, y in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        optimizer.step()

accelerator.print(f"loss {loss.item():.6f}, bits {sum_over_ranks(diloco.bits_sent)}")
accelerator.end_training()
