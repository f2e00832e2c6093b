"""RandAugment and the user's own transform, applied to a cropped training view."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fieldmark.data.views import Pixels, Preprocessing
from fieldmark.errors import FieldmarkError

Transform = Callable[[Image.Image], Image.Image]

_SAMPLERS = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm),
    *(torch.rand_like, torch.randn_like, torch.randint_like),
    *(torch.normal, torch.bernoulli, torch.multinomial, torch.poisson),
    *(Tensor.uniform_, Tensor.normal_, Tensor.random_, Tensor.bernoulli_, Tensor.exponential_),
    *(Tensor.bernoulli, Tensor.multinomial),
}


class _OwnGenerator(TorchFunctionMode):
    """Inside this context, this thread's random tensors come from a generator of their own.

    torchvision draws from the global one, which the other threads and the model share.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function in _SAMPLERS and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self.generator}
        return function(*args, **kwargs)


@dataclass(frozen=True)
class SeededTransforms:
    """Applies each transform in turn, with random numbers that depend on the seed alone."""

    transforms: Sequence[Transform]

    def __call__(self, pixels: Pixels, seed: Sequence[int]) -> Pixels:
        image = Image.fromarray(pixels)
        size = image.size
        with _OwnGenerator(int(np.random.SeedSequence(seed).generate_state(1)[0])):
            for transform in self.transforms:
                image = transform(image)
        if not isinstance(image, Image.Image):
            raise FieldmarkError(
                f"The transform must return a PIL image, not a {type(image).__name__}. fieldmark "
                "converts and normalises it, so leave out ToTensor and Normalize."
            )
        if image.size != size:
            raise FieldmarkError(
                f"The transform must keep the view's size of {size}, and it returned {image.size}. "
                "Crops are set by crop_area and --size."
            )
        return np.asarray(image.convert("RGB"))


def rand_augment(ops: int, magnitude: int, inputs: Preprocessing) -> Transform:
    """torchvision's RandAugment. The mean colour fills what a shear or a shift uncovers."""
    from torchvision.transforms import InterpolationMode, v2

    fill = [round(255 * mean) for mean in inputs.mean]
    return v2.RandAugment(ops, magnitude, interpolation=InterpolationMode.BILINEAR, fill=fill)
