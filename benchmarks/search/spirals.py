"""A real training for `benchmarks.search.real_training`: a network that classifies spirals."""

import io
import math

import torch
from torch import nn

import sweep
from examples.script.train import sample_spirals

TRAINING_COUNT, VALIDATION_COUNT = 768, 2000


def train(trial: sweep.Trial, rate, momentum, weight_decay, width, depth, epochs):
    """Train by SGD with a cosine schedule. Report the validation loss after each epoch."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    points, labels = sample_spirals(TRAINING_COUNT + VALIDATION_COUNT)
    layers = [nn.Linear(2, width), nn.ReLU()]
    for _ in range(depth - 1):
        layers += [nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Linear(width, 3))
    optimiser = torch.optim.SGD(network.parameters(), rate, momentum, weight_decay=weight_decay)
    first_epoch = 0
    if trial.checkpoint:
        first_epoch, network_state, optimiser_state = torch.load(io.BytesIO(trial.checkpoint))
        network.load_state_dict(network_state)
        optimiser.load_state_dict(optimiser_state)
    for epoch in range(first_epoch, epochs):
        optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * epoch / epochs)) / 2
        torch.manual_seed(epoch)
        for batch in torch.randperm(TRAINING_COUNT).split(96):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(points[batch]), labels[batch]).backward()
            optimiser.step()
        with torch.no_grad():
            logits = network(points[TRAINING_COUNT:])
        loss = nn.functional.cross_entropy(logits, labels[TRAINING_COUNT:])
        torch.save([epoch + 1, network.state_dict(), optimiser.state_dict()], file := io.BytesIO())
        trial.report({"loss": loss.item()}, checkpoint=file.getvalue())
