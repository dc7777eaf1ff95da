"""The real models as PyTorch runs them."""

import sys
from unittest import mock

SMOL, RESNET = "HuggingFaceTB/SmolLM2-135M-Instruct", "timm/resnet18.a1_in1k"


def language_model(name, dtype):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()


def resnet():
    """timm imports torchvision, which its ResNet does not use and CPU builds of PyTorch lack."""
    names = [
        "",
        ".transforms",
        ".transforms.functional",
        ".datasets",
        ".ops",
        ".ops.misc",
        ".models.feature_extraction",
    ]
    stand_ins = {f"torchvision{name}": mock.MagicMock() for name in names}
    stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
    sys.modules.update(stand_ins)
    try:
        import timm
    finally:
        for name in stand_ins:
            del sys.modules[name]
    return timm.create_model(RESNET.removeprefix("timm/"), pretrained=True).eval()
