"""fastai's usual recipe: ResNet-18, fine-tuned for four epochs.

python fastai_recipe.py train DIRECTORY IMAGE_SIZE WEIGHTS.safetensors
python fastai_recipe.py predict DIRECTORY IMAGE_SIZE WEIGHTS.safetensors > labels.csv
"""

import csv
import sys
from pathlib import Path

from fastai.vision import all as vision
from safetensors.torch import load_model, save_model


class SkipValidation(vision.Callback):
    def before_validate(self):
        raise vision.CancelValidException


if __name__ == "__main__":
    action, source, image_size, weights = sys.argv[1:]
    vision.set_seed(0)
    loaders = vision.ImageDataLoaders.from_folder(
        Path(source).parent,
        valid="test",
        item_tfms=vision.Resize(int(image_size), method="squish"),
        batch_tfms=vision.aug_transforms(),
        bs=32,
    )
    learner = vision.vision_learner(loaders, "resnet18.tv_in1k")
    with learner.no_bar(), learner.no_logging():
        if action == "train":
            learner.fine_tune(3, cbs=SkipValidation())
            save_model(learner.model, weights)
        else:
            load_model(learner.model, weights)
            labels = [loaders.vocab[index] for index in learner.get_preds()[0].argmax(1)]
            csv.writer(sys.stdout).writerows([("path", "label"), *zip(loaders.valid.items, labels, strict=True)])
