"""The peak of live bytes when PyTorch trains the GPT of tallow's benchmark of training, on the CPU.

Each half of a layer is checkpointed, and so is each chunk of the loss.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

LAYERS, WIDTH, HEADS, WORDS, BATCH, LENGTH, LOSS_ROWS = 12, 768, 12, 32_000, 8, 512, 512


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.into, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, states: Tensor) -> Tensor:
        parts = self.into(self.norm(states)).view(BATCH, LENGTH, 3 * HEADS, -1)
        queries, keys, values = parts.transpose(1, 2).chunk(3, dim=1)
        # Written out as in candle, where PyTorch could use a fused kernel.
        scores = queries / (WIDTH // HEADS) ** 0.5 @ keys.transpose(2, 3)
        scores = scores + (torch.ones(LENGTH, LENGTH).tril() - 1) * 1e9
        return self.out((scores.softmax(-1) @ values).transpose(1, 2).flatten(2))


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(WORDS, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.halves = nn.ModuleList()
        for _ in range(LAYERS):
            widen, narrow = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
            self.halves.extend([Attention(), nn.Sequential(nn.LayerNorm(WIDTH), widen, nn.GELU(), narrow)])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False))

    def loss(self, rows: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.head(rows), targets, reduction="sum")

    def forward(self, texts: Tensor) -> Tensor:
        states = self.tokens(texts) + self.positions
        for half in self.halves:
            states = states + checkpoint(half, states, use_reentrant=False)
        chunks = zip(states.flatten(0, 1).split(LOSS_ROWS), texts.flatten().split(LOSS_ROWS))
        losses = [checkpoint(self.loss, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.stack(losses).sum() / texts.numel()


def main() -> None:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        model = Gpt()
        optimizer = torch.optim.AdamW(model.parameters())
        # The optimizer makes its state in the first.
        for _ in range(2):
            model(torch.zeros(BATCH, LENGTH, dtype=torch.long)).backward()
            optimizer.step()
            optimizer.zero_grad()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    print(f"PyTorch {torch.__version__}: {peak >> 20} MiB live at the peak")


if __name__ == "__main__":
    main()
