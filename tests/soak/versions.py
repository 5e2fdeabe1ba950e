"""An endless supply of adapters with new contents, and PEFT's model for each."""

import copy
import itertools
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file, save_file

from tests.support import Oracle, save_adapter, train

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SHAPES = [
    (torch.float32, {"r": 3}),
    (torch.bfloat16, {"r": 16, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj"]}),
    (torch.float16, {"r": 40, "lora_alpha": 40, "target_modules": ["k_proj", "up_proj"]}),
    (torch.float32, {"r": 64, "lora_alpha": 32}),  # Half a megabyte, so that a lost one shows.
]


class Version(NamedTuple):
    folder: Path
    shape: int


class Versions:
    """PEFT writes and loads each shape once. After that only the tensors change, which is quick."""

    def __init__(self, model, root):
        self._root, self._numbers, self._written = root, itertools.count(), set()
        self._base, self._patterns, self._models = Oracle(model).model(), [], []
        for shape, (dtype, settings) in enumerate(SHAPES):
            self._patterns.append(root / f"shape-{shape}")
            save_adapter(model, self._patterns[-1], shape, dtype, **settings)
            self._models.append(train(copy.deepcopy(self._base), **settings).eval())
        self._held = [None] * len(SHAPES)

    def write(self, rng):
        shape = rng.randrange(len(SHAPES))
        version = Version(self._root / str(next(self._numbers)), shape)
        generator = torch.Generator().manual_seed(rng.getrandbits(63))
        tensors = load_file(self._patterns[shape] / WEIGHTS)
        for name in sorted(name for name in tensors if "lora_B" in name):
            tensors[name] = torch.empty_like(tensors[name]).normal_(0, 0.1, generator=generator)
        version.folder.mkdir()
        shutil.copy(self._patterns[shape] / CONFIG, version.folder)
        save_file(tensors, version.folder / WEIGHTS)
        self._written.add(version)
        return version

    def write_broken(self, rng):
        version = self.write(rng)
        file = version.folder / rng.choice([CONFIG, WEIGHTS])
        file.write_bytes(file.read_bytes()[: rng.randrange(1, 200)])
        return version

    def delete_all_but(self, kept):
        for version in self._written - kept:
            shutil.rmtree(version.folder)
        self._written &= kept

    def model(self, version):
        """Valid until the next call. None is the base model."""
        if version is None:
            return self._base
        model = self._models[version.shape]
        if self._held[version.shape] != version:
            set_peft_model_state_dict(model, load_file(version.folder / WEIGHTS))
            self._held[version.shape] = version
        return model
