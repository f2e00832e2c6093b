"""NABirds in its official layout (Van Horn and others, 2015)."""

from pathlib import Path

from fieldmark.data.dataset import Dataset
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.layouts.cub import has_lists, is_nabirds, read_lists


def _read(root: Path) -> Dataset:
    # The id keeps two classes apart even if the taxonomy gives them one name.
    return read_lists(NABIRDS, root, lambda key, name: f"{key:0>4}.{name}")


NABIRDS = Benchmark(
    name="nabirds",
    title="NABirds",
    source="dl.allaboutbirds.org/nabirds",
    classes=555,
    photos=48_562,
    homes=("nabirds",),
    recognise=lambda root: has_lists(root) and is_nabirds(root),
    read=_read,
)
