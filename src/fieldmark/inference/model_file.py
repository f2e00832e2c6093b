"""model.safetensors: the weights, and in its header all else that prediction needs."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from fieldmark.data.boxes import MARGIN
from fieldmark.data.taxonomy import Taxonomy
from fieldmark.data.views import Preprocessing
from fieldmark.errors import FieldmarkError
from fieldmark.evaluation import ood
from fieldmark.evaluation.calibration import Calibration
from fieldmark.inference.decision import Scores
from fieldmark.models.checksum import CHECKSUM_KEY, check_intact, checksum
from fieldmark.models.loading import build_backbone
from fieldmark.models.members import Member
from fieldmark.models.names import BackboneSpec
from fieldmark.models.net import Net, members_of
from fieldmark.models.weights import HEADER_KEY
from fieldmark.options import parse_options
from fieldmark.parts.front_door import FrontDoor
from fieldmark.runs.files import check_format, write_bytes
from fieldmark.runs.folder import IDENTITY, MODEL

# 1 has no prototypes and no held-out scores. 3 adds members, and is written only if there are some.
# Older readers ignore "held_out", "boxes", "taxonomy" and the checksum, so those need no new one.
FORMAT, _SINGLE_FORMAT = 3, 2
_PROTOTYPES = "prototypes"
# Fields of the calibration that the header stores under other keys.
_STORED_KEYS = {"conformity_scores": "truths", "ood_scores": "familiarities"}
_OPTIONAL = ("unscored_classes", "tuned_further")  # stored only if set; older readers lack them
# Stored apart, as is the box margin: older readers refuse new keys in the sections that they know.
_HELD_OUT = ("confidences", "is_wrong")
_SAMPLING = ("on_chosen", "after_chosen")  # and only if set


@dataclass(frozen=True, kw_only=True)
class ModelBundle:
    """What a model file holds."""

    net: Net
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    calibration: Calibration
    method: str  # a record only: loading never imports the method
    # (C, D), class means of the head's input. Format 1 has none.
    prototypes: Tensor | None = None
    taxonomy: Taxonomy | None = None
    on_boxes: bool = False  # it learnt from boxes, and not from whole photos

    def ood_score(self, features: Tensor, logits: Tensor) -> Tensor:
        """(N,), the score that the calibration's `unknown_below` is a threshold of."""
        if self.prototypes is None:
            return self.calibration.probabilities(logits).amax(1)
        return ood.ood_score(features, logits, self.prototypes)

    def scores(self, logits: Tensor, features: Tensor, undetected: bool = False) -> Scores:
        """What an answer needs of one photo's logits (C,) and features (D,)."""
        return Scores(logits, self.ood_score(features[None], logits[None]).item(), undetected)


def write_model(path: Path, bundle: ModelBundle) -> None:
    net, calibration = bundle.net, dict(vars(bundle.calibration))
    held_out = {key: calibration.pop(key) for key in _HELD_OUT}
    sampling = {key: True for key in _SAMPLING if calibration.pop(key)}
    preprocessing = asdict(bundle.preprocessing)
    boxes = {"margin": preprocessing.pop("box_margin"), "trained_on": bundle.on_boxes}
    header: dict[str, Any] = {
        "format": FORMAT if net.members else _SINGLE_FORMAT,
        "method": bundle.method,
        "classes": bundle.classes,
        "backbone": net.backbone.spec.to_json(),
        "neck": None if net.neck is None else net.neck.config,
        "preprocessing": preprocessing,
        "calibration": {
            _STORED_KEYS.get(key, key): value
            for key, value in calibration.items()
            if value or key not in _OPTIONAL
        },
        "held_out": held_out,
        "boxes": boxes,
        **sampling,
    }
    if bundle.taxonomy:
        header["taxonomy"] = asdict(bundle.taxonomy)
    if net.backbone.origin:
        header["origin"] = net.backbone.origin
    if net.members:
        header["members"] = [member.to_json() for member in members_of(net)]
    tensors = net.state_dict()
    if bundle.prototypes is not None:
        tensors[_PROTOTYPES] = bundle.prototypes
    weights = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    header[CHECKSUM_KEY] = checksum(header, weights)
    write_bytes(path, save(weights, {HEADER_KEY: json.dumps(header)}))


def read_model(path: Path) -> ModelBundle:
    """`path` is a model file or a run folder. Touches neither the network nor any other file."""
    path = _model_file(path)
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[HEADER_KEY])
            check_format(path, header["format"], FORMAT)
            # Copies, so that the model outlives its file.
            weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except PermissionError:
        raise FieldmarkError(f"Cannot read {path}: permission denied.") from None
    except (SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
        raise FieldmarkError(
            f"{path} is not a fieldmark model, or is cut short. Give a run folder made by "
            f"`fieldmark train`, or its {MODEL}."
        ) from error
    check_intact(path, header, weights)
    try:
        return _rebuild(header, weights)
    except (
        FieldmarkError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
    ) as error:
        cause = str(error).partition("\n")[0].rstrip(".: ")
        raise FieldmarkError(
            f"The model {path} is damaged, or needs a newer timm ({cause}). Copy it again."
        ) from error


def _model_file(path: Path) -> Path:
    if not path.exists():
        raise FieldmarkError(f"There is no model at {path}. Give a run folder or its {MODEL}.")
    if not path.is_dir():
        return path
    if not (path / MODEL).exists():
        is_run = (path / IDENTITY).exists()
        remedy = "Its training has not finished: run it again" if is_run else "Give a run folder"
        raise FieldmarkError(f"{path} holds no {MODEL}. {remedy}.")
    return path / MODEL


def _rebuild(header: dict[str, Any], weights: dict[str, Tensor]) -> ModelBundle:
    classes = tuple(map(str, header["classes"]))
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random state alone
        backbone = build_backbone(BackboneSpec(**header["backbone"]))
        members = [Member.from_json(each, backbone.inputs) for each in header.get("members", ())]
    backbone.origin = dict(header.get("origin", {}))
    with torch.device("meta"):  # a damaged header's sizes must not allocate memory
        neck = None if header["neck"] is None else FrontDoor(**header["neck"])
        width = backbone.dim if neck is None else neck.config["out"]
        width += sum(member.backbone.dim for member in members)
        head = nn.Linear(width, len(classes), bias="head.bias" in weights)
    net = Net(backbone, head, neck, members)
    prototypes = weights.pop(_PROTOTYPES, None)
    if prototypes is not None and prototypes.shape != net.head.weight.shape:
        raise ValueError("its prototypes do not fit its head")
    net.load_state_dict(weights, assign=True)
    boxes = header.get("boxes", {"margin": MARGIN, "trained_on": False})
    view = header["preprocessing"] | {"box_margin": boxes["margin"]}
    preprocessing = parse_options(Preprocessing, view)
    if preprocessing.size != backbone.spec.size:
        raise ValueError("its two input sizes differ")
    field_of = {stored: name for name, stored in _STORED_KEYS.items()}
    calibration = {field_of.get(key, key): value for key, value in header["calibration"].items()}
    calibration |= header.get("held_out", {}) | {key: header.get(key, False) for key in _SAMPLING}
    return ModelBundle(
        net=net.float().eval().requires_grad_(False),
        classes=classes,
        preprocessing=preprocessing,
        calibration=parse_options(Calibration, calibration),
        method=header["method"],
        prototypes=None if prototypes is None else prototypes.float(),
        taxonomy=Taxonomy.from_json(header["taxonomy"]) if "taxonomy" in header else None,
        on_boxes=bool(boxes["trained_on"]),
    )
