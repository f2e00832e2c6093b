"""The papers' protocols, as named recipes."""

from fieldmark.training.recipe import Recipe

_PAPER_PROBE = {"probe_solver": "epochs"}

NAMED = {
    "protoreg-paper": Recipe(
        {
            "method": "protoreg",
            "backbone": "resnet50.tv_in1k",
            "size": 224,
            "resize": "squash",
            "eval_crop": 224 / 256,
            "interpolation": "bilinear",
            "decode_side": 800,  # the smallest crop then still has 224 pixels a side
            "crop_area": 0.08,
            "crop_shape": "square",
            "optimizer": "sgd",
            "lr": 1e-3,
            "head_lr": 1e-2,
            "weight_decay": 1e-4,
            "batch_size": 64,
            "epochs": 100,
            "warmup": 0,
        },
        {
            "probe": _PAPER_PROBE,
            "lp-ft": _PAPER_PROBE,
            "protoreg-lp": {**_PAPER_PROBE, "probe_patience": 1},
        },
    ),
}
