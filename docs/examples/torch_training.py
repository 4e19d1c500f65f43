"""Trains a small language model on four CPU processes: `torchrun --nproc-per-node 4 torch_training.py`."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import dtensor_lower.torch


class LanguageModel(nn.Module):
    def __init__(self, words=64, width=32):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.layer = nn.TransformerEncoderLayer(width, 4, 16 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, words)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1] - 1, tokens.device)
        logits = self.head(self.layer(self.embedding(tokens[:, :-1]), mask, is_causal=True))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def main():
    mesh = init_device_mesh("cpu", (4,), mesh_dim_names=("x",))
    torch.manual_seed(0)  # Every rank passes the whole batch, so all must draw the same one.
    tokens = (torch.randint(64, (8, 1)) + torch.arange(17)) % 64
    model = LanguageModel()

    plan = dtensor_lower.torch.auto_shard(model, (tokens,), mesh=mesh)
    model = plan.apply(model)
    comparison = plan.verify(model, (tokens,))

    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for _ in range(5):
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 2))
    if mesh.get_rank() == 0:
        print(plan, comparison, f"losses: {losses}", sep="\n")


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
