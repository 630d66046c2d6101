"""The TPU slices that Cloud TPU's queued resources serve."""

import dataclasses
import re

from coaching_jax.support.errors import UserError, unknown


@dataclasses.dataclass(frozen=True)
class Generation:
    api_name: str
    runtime: str
    gib_per_chip: float
    units_per_chip: int  # a slice's number counts cores for v4 and v5p, and chips for v5e and v6e
    topologies: dict[int, str]  # by the number of chips


_MESHES_2D = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_MESHES_3D = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8"}
_MESHES_3D |= {512: "8x8x8", 1024: "8x8x16", 2048: "8x16x16"}
GENERATIONS = {
    "v4": Generation("v4", "tpu-ubuntu2204-base", 30.75, 2, _MESHES_3D),
    "v5e": Generation("v5litepod", "v2-alpha-tpuv5-lite", 15.75, 1, _MESHES_2D),
    "v5p": Generation("v5p", "v2-alpha-tpuv5", 95.74, 2, _MESHES_3D),
    "v6e": Generation("v6e", "v2-alpha-tpuv6e", 31.25, 1, _MESHES_2D),
}


@dataclasses.dataclass(frozen=True)
class Slice:
    kind: str
    chips: int

    @classmethod
    def parse(cls, name: str) -> "Slice":
        kind, _, size = name.partition("-")
        kind = kind.replace("v5litepod", "v5e")
        if re.match(r"(tpu|v)7", kind.lower()):
            raise UserError(f"Queued resources do not serve {name}. Use the GKE manifest, launch/jobset.yaml.")
        if kind not in GENERATIONS:
            raise unknown("kind of TPU", kind, GENERATIONS)
        sizes = {str(option): option for option in cls(kind, 0).larger()}
        if f"{kind}-{size}" not in sizes:
            raise unknown("TPU slice", name, sizes)
        return sizes[f"{kind}-{size}"]

    @property
    def generation(self) -> Generation:
        return GENERATIONS[self.kind]

    @property
    def accelerator_type(self) -> str:
        return str(self).replace(self.kind, self.generation.api_name)

    @property
    def topology(self) -> str:
        return self.generation.topologies[self.chips]

    def larger(self) -> list["Slice"]:
        return [Slice(self.kind, chips) for chips in self.generation.topologies if chips > self.chips]

    def __str__(self) -> str:
        return f"{self.kind}-{self.chips * self.generation.units_per_chip}"
