"""Every benchmark that has a reader."""

from fieldmark.data.layouts.aircraft import AIRCRAFT
from fieldmark.data.layouts.caltech import CALTECH
from fieldmark.data.layouts.cars import CARS
from fieldmark.data.layouts.cifar import CIFAR10, CIFAR100
from fieldmark.data.layouts.cub import CUB, NABIRDS
from fieldmark.data.layouts.isic import ISIC
from fieldmark.data.layouts.vegfru import VEGFRU
from fieldmark.data.layouts.waterbirds import WATERBIRDS

BENCHMARKS = {
    each.name: each
    for each in (CUB, CARS, AIRCRAFT, NABIRDS, CALTECH, CIFAR10, CIFAR100, VEGFRU, ISIC, WATERBIRDS)
}
