"""Names what a pretrained ResNet-18 sees in a photograph, with and without faltung."""

import argparse
from pathlib import Path

import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config

import faltung


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "image", type=Path, nargs="?", help="by default, a temple from scikit-learn"
    )
    path = parser.parse_args().image
    try:
        image = Image.open(path) if path else Image.fromarray(load_sample_image("china.jpg"))
    except OSError as error:
        parser.error(str(error))

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    batch = create_transform(**resolve_model_data_config(model))(image.convert("RGB"))[None]

    with torch.no_grad():
        theirs = model(batch)[0]
        with faltung.torch.enabled():
            ours = model(batch)[0]

    for name, scores in (("PyTorch", theirs), ("faltung", ours)):
        share, label = scores.softmax(0).max(0)
        print(f"{name}: {ImageNetInfo().index_to_description(int(label))} ({share:.0%})")
    print(f"The scores differ by {(ours - theirs).norm() / theirs.norm():.1e} of their norm.\n")
    print(faltung.torch.report())


if __name__ == "__main__":
    main()
