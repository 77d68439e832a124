"""Train a small classifier on three interleaved spirals."""

import argparse
import math
from pathlib import Path

import torch
from torch import nn


def sample_spirals(count):
    label, radius = torch.randint(3, (count,)), torch.rand(count)
    angle = 2 * math.pi * label / 3 + 8 * radius + 0.25 * torch.randn(count)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), label


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("output"))
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    points, labels = (tensor.to(device) for tensor in sample_spirals(5000))
    torch.manual_seed(args.seed)
    hidden_layers = [
        nn.Linear(2, args.width),
        nn.ReLU(),
        nn.Linear(args.width, args.width),
        nn.ReLU(),
    ]
    model = nn.Sequential(*hidden_layers, nn.Linear(args.width, 3)).to(device)
    optimiser = torch.optim.Adam(model.parameters(), args.lr)

    last_epoch, checkpoint_path = 0, args.out / "last.pt"
    args.out.mkdir(exist_ok=True)
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path)
        model.load_state_dict(checkpoint["model"])
        optimiser.load_state_dict(checkpoint["optimiser"])
        torch.set_rng_state(checkpoint["rng"])
        last_epoch = checkpoint["epoch"]

    for epoch in range(last_epoch + 1, args.epochs + 1):
        for batch in torch.randperm(4000).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(points[batch]), labels[batch]).backward()
            optimiser.step()
        with torch.no_grad():
            logits = model(points[4000:])
        loss = nn.functional.cross_entropy(logits, labels[4000:])
        accuracy = (logits.argmax(1) == labels[4000:]).float().mean()
        state = {"model": model.state_dict(), "optimiser": optimiser.state_dict(), "epoch": epoch}
        torch.save(state | {"rng": torch.get_rng_state()}, checkpoint_path)
        print(f"epoch {epoch}: val loss {loss:.4f}, accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
