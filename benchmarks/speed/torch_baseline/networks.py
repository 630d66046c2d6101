"""WideResNet-28-2 and ResNet-50, layer for layer as in coaching_jax/models."""

from torch import Tensor, nn


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), nn.LeakyReLU(0.1, inplace=True))
        self.shortcut = conv(inputs, outputs, 1, stride) if inputs != outputs else None
        self.branch = nn.Sequential(
            conv(inputs, outputs, 3, stride),
            nn.BatchNorm2d(outputs),
            nn.LeakyReLU(0.1, inplace=True),
            conv(outputs, outputs, 3),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.activate(x)
        return (x if self.shortcut is None else self.shortcut(y)) + self.branch(y)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(conv(inputs, width, 1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)),
            *(conv(width, width, 3, stride), nn.BatchNorm2d(width), nn.ReLU(inplace=True)),
            *(conv(width, 4 * width, 1), nn.BatchNorm2d(4 * width)),
        )
        projects = inputs != 4 * width
        self.shortcut = nn.Sequential(*[conv(inputs, 4 * width, 1, stride), nn.BatchNorm2d(4 * width)] * projects)

    def forward(self, x: Tensor) -> Tensor:
        return (self.shortcut(x) + self.branch(x)).relu_()


def make_network(arch: str, classes: int, dropout: float) -> nn.Module:
    layers: list[nn.Module]
    if arch == "wrn28_2":
        layers, channels = [conv(3, 16, 3)], 16
        for stage in range(3):
            for index in range(4):
                layers.append(WideBlock(channels, 32 * 2**stage, 2 if stage and not index else 1))
                channels = 32 * 2**stage
        layers += [nn.BatchNorm2d(channels), nn.LeakyReLU(0.1, inplace=True)]
    else:
        layers, channels = [conv(3, 64, 7, 2), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for index in range(blocks):
                layers.append(Bottleneck(channels, 64 * 2**stage, 2 if stage and not index else 1))
                channels = 256 * 2**stage
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(channels, classes)
    )
