"""Algorithm 1. Nothing in it waits for the device."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy

from benchmarks.speed.torch_baseline.networks import make_network


class Coaching:
    def __init__(self, style: str, config: dict[str, Any], device: torch.device) -> None:
        self.config, self.device = config, device
        self.layout = torch.contiguous_format if style == "eager" else torch.channels_last
        self.mixed = style != "eager" and device.type == "cuda"
        torch.backends.cudnn.benchmark = style != "eager"
        teacher, student = (
            make_network(config[role]["arch"], config["data"]["num_classes"], config[role]["dropout"]).to(
                device, memory_format=self.layout
            )
            for role in ("teacher", "student")
        )
        # The student's weights under BatchNorm layers that keep no statistics, for its pass over the labels.
        student_on_labels = copy.deepcopy(student, {id(parameter): parameter for parameter in student.parameters()})
        for layer in student_on_labels.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
        self.optimizers = {
            role: torch.optim.SGD(
                network.parameters(), 0.01, 0.9, weight_decay=config[role]["weight_decay"], nesterov=True
            )
            for role, network in (("teacher", teacher), ("student", student))
        }
        self.weights = list(student.parameters())
        self.average = [weight.detach().clone() for weight in self.weights]
        self.baseline = torch.zeros((), device=device)
        networks = (teacher, student, student_on_labels)
        if style == "compiled":  # on a GPU, this mode replays CUDA graphs
            networks = (torch.compile(network, mode="reduce-overhead", dynamic=False) for network in networks)
        self.teacher, self.student, self.student_on_labels = networks

    def step(self, labeled: Tensor, labels: Tensor, weak: Tensor, strong: Tensor) -> Tensor:
        method, smoothing = self.config["method"], self.config["student"]["label_smoothing"]
        torch.compiler.cudagraph_mark_step_begin()
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()
        logits = self.forward(self.teacher, torch.cat([labeled, weak, strong]))
        on_labeled, on_weak, on_strong = logits.split([len(labeled), len(weak), len(strong)])
        pseudo_labels = (on_weak.detach() - torch.empty_like(on_weak).exponential_().log()).argmax(dim=1)

        cross_entropy(self.forward(self.student, weak), pseudo_labels, label_smoothing=smoothing).backward()
        unlabeled_gradient = torch.cat([weight.grad.reshape(-1) for weight in self.weights])
        self.optimizers["student"].step()
        with torch.no_grad():
            torch._foreach_lerp_(self.average, self.weights, 0.01)

        gradients = torch.autograd.grad(
            cross_entropy(self.forward(self.student_on_labels, labeled), labels), self.weights
        )
        h = cosine_similarity(unlabeled_gradient, torch.cat([gradient.reshape(-1) for gradient in gradients]), dim=0)
        targets = (on_weak.detach() / method["uda_temperature"]).softmax(dim=1)
        loss = (
            (h - self.baseline) * cross_entropy(on_weak, pseudo_labels)
            + cross_entropy(on_labeled, labels, label_smoothing=smoothing)
            + method["uda_weight"] * cross_entropy(on_strong, targets)
        )
        loss.backward()
        self.optimizers["teacher"].step()
        self.baseline = self.baseline.lerp(h, 0.01)
        return loss.detach()

    def supervised_step(self, labeled: Tensor, labels: Tensor, *unused: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        self.optimizers["student"].zero_grad()
        smoothing = self.config["student"]["label_smoothing"]
        loss = cross_entropy(self.forward(self.student, labeled), labels, label_smoothing=smoothing)
        loss.backward()
        self.optimizers["student"].step()
        with torch.no_grad():
            torch._foreach_lerp_(self.average, self.weights, 0.01)
        return loss.detach()

    def forward(self, network: nn.Module, images: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed):
            return network(images.contiguous(memory_format=self.layout)).float()
