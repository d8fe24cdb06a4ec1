"""Train six small digit classifiers, measure them, and build a two-column paper from the results.

Every table, figure and number in paper.tex comes from graphprof. Writes them into the folder given, or ./paper, and
compiles the paper there if pdflatex is installed. Needs scikit-learn, for its digits, and matplotlib.
"""

import argparse
import shutil
import subprocess
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import graphprof
from graphprof import Latex

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, default=Path("paper"))
parser.add_argument("--steps", type=int, default=200, help="of training")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--repeats", type=int, default=50, help="timed runs in each measurement")
options = parser.parse_args()


def cnn(width):
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(block(1, width), block(width, width), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * width, 10))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        normed = self.norm1(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


class ViT(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.patches = nn.Conv2d(1, width, 4, stride=2)
        self.positions = nn.Parameter(torch.randn(9, width) / 4)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.blocks(tokens).mean(1))


def trained(build, width, seed):
    torch.manual_seed(seed)
    model = build(width)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    for batch in torch.randint(TEST, len(images), (options.steps, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def accuracy_of(model):
    return 100 * (model(images[:TEST]).argmax(1) == labels[:TEST]).float().mean().item()


def measure(model, batch=64):
    return graphprof.profile(model, images[:batch], repeats=options.repeats)


TEST = 500  # The first images are held out.
digits = load_digits()
images, labels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
families = {
    "Convolutional": {"CNN-S": (cnn, 4), "CNN-M": (cnn, 12), "CNN-L": (cnn, 32)},
    Latex(r"Transformer~\cite{vit}"): {"ViT-S": (ViT, 8), "ViT-M": (ViT, 24), "ViT-L": (ViT, 48)},
}
recipes = {name: recipe for family in families.values() for name, recipe in family.items()}
models = {name: [trained(*recipe, seed) for seed in range(options.seeds)] for name, recipe in recipes.items()}
runs = {name: [] for name in models}
for seed in range(options.seeds):  # In turns, so that a drift of the machine favours no variant.
    for name, seeds in models.items():
        runs[name].append(measure(seeds[seed]))

folder = options.folder
folder.mkdir(parents=True, exist_ok=True)

comparison = graphprof.compare(
    {family: {name: runs[name] for name in members} for family, members in families.items()},
    extra={"Accuracy (%)": {name: [accuracy_of(model) for model in seeds] for name, seeds in models.items()}},
    decimals={"Accuracy (%)": 1},
)
comparison.show()
comparison.save(folder / "comparison.tex", caption="Cost and accuracy on a batch of 64 digits.", label="tab:models")
comparison.save(folder / "macros.tex", "latex_macros")
comparison.plot(x="macs", y="Accuracy (%)").savefig(folder / "pareto.pdf")
comparison.plot("breakdown", by="kind").savefig(folder / "breakdown.pdf")

kinds = runs["ViT-L"][0].table("kinds")
kinds.save(folder / "kinds.tex", caption="Cost of ViT-L by kind of layer.", label="tab:kinds")
kinds.save(folder / "kinds-macros.tex", "latex_macros", prefix="Kind")

largest = {name: models[name][0] for name in ("CNN-L", "ViT-L")}
batches = graphprof.sweep(measure, model=largest, batch=[1, 4, 16, 64, 256])
batches.save(folder / "batches.tex", caption="Latency and throughput by batch size.", label="tab:batches")
batches.plot(x="batch", y="items_per_s").savefig(folder / "batches.pdf")

shutil.copy(Path(__file__).with_suffix(".tex"), folder / "paper.tex")
if shutil.which("pdflatex"):
    for _ in range(2):  # The second pass fills in the references.
        command = ["pdflatex", "-interaction=batchmode", "-halt-on-error", "paper.tex"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    print(f"Wrote {folder / 'paper.pdf'}")
