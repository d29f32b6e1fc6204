"""What watch() costs in time and memory, beside the plain step and anomaly mode."""

import resource
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from statistics import mean, median
from time import process_time

import torch
from torch import Tensor, nn
from torch.autograd import detect_anomaly
from torch.utils.data import DataLoader, Dataset, TensorDataset

from gradclinic import watch
from gradclinic.course import small_unet, unet_inputs

ROUNDS, SECONDS_A_ROUND, FEWEST_STEPS = 7, 0.5, 50
STRETCH = 5
Step = Callable[[], None]
Context = Callable[[], AbstractContextManager[object]]


def adam_step(model: nn.Module, forward: Callable[[], Tensor]) -> Step:
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        forward().square().mean().backward()
        optimizer.step()

    return step


def unet() -> Step:
    model, inputs = small_unet(), unet_inputs()
    return adam_step(model, lambda: model(*inputs).sample)


def transformer() -> Step:
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model, tokens = nn.TransformerEncoder(layer, 4), torch.randn(8, 32, 64)
    return adam_step(model, lambda: model(tokens))


def rnn(length: int = 100, around: Context = nullcontext) -> Step:
    into, across = nn.Linear(32, 32), nn.Linear(32, 32)
    sequence = torch.randn(length, 8, 32)

    def unrolled() -> Tensor:
        state = torch.zeros(8, 32)
        with around():
            for item in sequence:
                state = torch.tanh(into(item) + across(state))
        return state

    return adam_step(nn.ModuleList([into, across]), unrolled)


def rnn_under_autocast() -> Step:
    """Each weight's cast is used a hundred times, and watch() notes every use."""
    return rnn(around=partial(torch.autocast, "cpu", torch.bfloat16))


def mlp() -> Step:
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)), torch.randn(32, 32)
    return adam_step(model, lambda: model(x))


def slices() -> Step:
    table, rows = torch.zeros(200_000, 128), torch.randn(256, 128)

    def fill() -> None:
        for start in range(0, len(table) - 256, 256):
            table[start : start + 256] = rows

    return fill


def kv_cache() -> Step:
    project, token = nn.Linear(256, 768), torch.randn(4, 1, 256)
    keys, values = torch.zeros(2, 4, 4_096, 256)

    @torch.no_grad()
    def decode() -> None:
        for end in range(1, 65):
            query, keys[:, end - 1 : end], values[:, end - 1 : end] = project(token).chunk(3, -1)
            nn.functional.scaled_dot_product_attention(query, keys[:, :end], values[:, :end])

    return decode


def replay_buffer() -> Step:
    states = torch.zeros(200_000, 128)
    model = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 4))

    def act_and_sample() -> Tensor:
        for place in torch.randint(len(states), (4,)).tolist():
            states[place] = torch.randn(128)
        return model(states[torch.randint(len(states), (64,))])

    return adam_step(model, act_and_sample)


def sparse_embedding() -> Step:
    table = nn.Embedding(200_000, 128, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), 0.1)

    def step() -> None:
        optimizer.zero_grad()
        table(torch.randint(200_000, (256,))).square().mean().backward()
        optimizer.step()

    return step


def frozen_gpt2() -> Step:
    """A prompt is tuned through it. Its weights are random, but loaded as published ones are."""
    from transformers import GPT2Config, GPT2Model

    with tempfile.TemporaryDirectory() as folder:
        GPT2Model(GPT2Config()).save_pretrained(folder)
        model = GPT2Model.from_pretrained(folder).requires_grad_(False)
    prompt = nn.ParameterList([torch.randn(1, 32, 768)])
    return adam_step(prompt, lambda: model(inputs_embeds=prompt[0]).last_hidden_state)


def with_a_loader(model: nn.Module, dataset: Dataset) -> Step:
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(dataset, batch_size=32, shuffle=True)
    batches = chain.from_iterable(repeat(loader))

    def step() -> None:
        images, labels = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


def small_cnn() -> Step:
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(800, 10)),
    )
    return with_a_loader(
        model, TensorDataset(torch.randn(2048, 1, 28, 28), torch.arange(2048) % 10)
    )


class Augmented(Dataset):
    def __init__(self) -> None:
        self.images = torch.rand(2048, 1, 8, 8)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index].flip(-1).roll(1, -2) * 0.9 + 0.1 * torch.randn(1, 8, 8)
        image = (image - image.mean()) / (image.std() + 1e-5)
        return image.clamp(-3, 3).flatten(), index % 10


def busy_dataset() -> Step:
    return with_a_loader(
        nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)), Augmented()
    )


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.into, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.into(self.norms[0](x)).view(*x.shape[:2], 3, 4, -1).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(self.norms[1](x))


def generation() -> Step:
    model = nn.Sequential(nn.Embedding(50, 32), Block(32), Block(32), nn.Linear(32, 50)).eval()

    @torch.no_grad()
    def generate() -> None:
        tokens = torch.zeros(1, 1, dtype=torch.long)
        for _ in range(8):
            chances = (model(tokens)[:, -1] / 0.8).softmax(-1)
            tokens = torch.cat([tokens, torch.multinomial(chances, 1)], 1)

    return generate


def trial() -> None:
    step = mlp()
    for _ in range(3):
        step()


LOOP_ALONE = ("UNet", "small CNN with a DataLoader", "transformer", "RNN", "MLP")
WORKLOADS = {
    "UNet": unet,
    "small CNN with a DataLoader": small_cnn,
    "transformer": transformer,
    "RNN": rnn,
    "RNN under autocast": rnn_under_autocast,
    "MLP": mlp,
    "generation under no_grad": generation,
    "small operations in __getitem__": busy_dataset,
    "slices of a large tensor": slices,
    "KV cache": kv_cache,
    "replay buffer": replay_buffer,
    "sparse embedding": sparse_embedding,
    "frozen GPT-2": frozen_gpt2,
}


def seconds(step: Step, context: Context, steps: int) -> float:
    """CPU time. Opening and closing the context is counted too."""
    start = process_time()
    with context():
        for _ in range(steps):
            step()
    return process_time() - start


def ratio_to_plain(step: Step, context: Context, steps: int = 0) -> float:
    step()
    steps = steps or max(FEWEST_STEPS, round(SECONDS_A_ROUND / seconds(step, nullcontext, 1)))
    return median(
        seconds(step, context, steps) / seconds(step, nullcontext, steps) for _ in range(ROUNDS)
    )


def growth() -> float:
    """Each length runs for a long stretch, so that it pays for the full collections that it causes.

    Those are rare and slow. In short rounds, the result depends on which side they happen to hit.
    """
    long, short = (partial(seconds, rnn(length), watch, 4) for length in (1000, 100))
    long(), short()
    slow = fast = 0.0
    for _ in range(ROUNDS):
        slow += mean(long() for _ in range(STRETCH))
        fast += mean(short() for _ in range(10 * STRETCH))
    return slow / fast


def peak_memory(steps: int) -> int:
    command = [sys.executable, str(Path(__file__)), str(steps)]
    return int(subprocess.run(command, capture_output=True, check=True, timeout=600).stdout)


def measure() -> dict[str, float]:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    figures = {}
    for name, make in WORKLOADS.items():
        step = make()
        steps = 8 if make is frozen_gpt2 else 0  # Each of its steps takes most of a second.
        figures[f"{name}: watch / plain"] = ratio_to_plain(step, watch, steps)
        if name in LOOP_ALONE:
            figures[f"{name}: deep=0 / plain"] = ratio_to_plain(step, partial(watch, deep=0))
        if make in (unet, transformer, rnn):
            figures[f"{name}: anomaly mode / plain"] = ratio_to_plain(step, detect_anomaly, 8)
    for trials in 100, 2_000:
        figures[f"a sweep of {trials} trials: watch / plain"] = ratio_to_plain(trial, watch, trials)
    figures["watch: 10 times the operations / 1"] = growth()
    figures["peak memory: 200 watched steps / 20"] = peak_memory(200) / peak_memory(20)
    return figures


if __name__ == "__main__":
    torch.set_num_threads(1)
    train = unet()
    with watch():
        for _ in range(int(sys.argv[1])):
            train()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
