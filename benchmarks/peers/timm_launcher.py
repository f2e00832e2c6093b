"""Runs a script of a timm checkout with the advantages that fieldmark's own loop has.

    python benchmarks/peers/timm_launcher.py CHECKOUT/train.py ARGUMENTS...

Every script gets our allocator. train.py also gets its photos decoded beforehand, at the size at
which fieldmark keeps them after its first epoch. In prediction, both tools decode every photo.
"""

import argparse
import runpy
import sys
from pathlib import Path


def decode_beforehand(size: int) -> None:
    """Have timm's datasets of folders decode their photos once, before their workers start."""
    import numpy as np
    from PIL import Image
    from timm.data import ImageDataset, dataset_factory

    from fieldmark.data.photos import decode
    from fieldmark.data.views import default_decode_side

    class DecodedDataset(ImageDataset):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options)
            side = default_decode_side(size)
            self.decoded = [(np.asarray(decode(path, side)), y) for path, y in self.reader.samples]

        def __getitem__(self, index: int) -> tuple[object, int]:
            pixels, label = self.decoded[index]
            return self.transform(Image.fromarray(pixels)), label

    dataset_factory.ImageDataset = DecodedDataset


def main() -> None:
    del sys.argv[0]
    script = Path(sys.argv[0])
    # As if the script were run itself. Imports wait for this, so that they find its own timm.
    sys.path[0] = str(script.parent)
    from fieldmark.models.devices import keep_freed_memory

    keep_freed_memory()
    if script.name == "train.py":
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--img-size", type=int, required=True)
        decode_beforehand(parser.parse_known_args()[0].img_size)
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
