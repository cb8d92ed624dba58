"""Real images with the kinds of copy that users' data sets hold."""

from functools import cache

import numpy as np
from PIL import Image, ImageEnhance, ImageOps
from sklearn.datasets import load_sample_images


@cache
def crop_sources(side=40):
    """Return the disjoint crops of two photos, the most textured first."""
    crops = [
        photo[top : top + side, left : left + side]
        for photo in load_sample_images().images
        for top in range(0, 427 - side, side)
        for left in range(0, 640 - side, side)
    ]
    return [Image.fromarray(crop) for crop in sorted(crops, key=lambda crop: -np.diff(crop.mean(2)).std())]


def crop_fraction(image, left, top, fraction):
    box = np.array([left, top, left + fraction, top + fraction]) * (*image.size, *image.size)
    return image.resize(image.size, Image.Resampling.BICUBIC, tuple(box))


def create_augmented_copies(image, generator):
    turned = image.transpose(Image.Transpose.ROTATE_90).resize(image.size)
    return [image, ImageOps.mirror(image), turned, crop_fraction(image, *generator.choice([0, 0.05, 0.1], 2), 0.9)]


def create_tilted_copies(image, generator):
    return [
        ImageOps.flip(image),
        *(image.rotate(generator.uniform(-7, 7), Image.Resampling.BILINEAR) for _ in range(3)),
    ]


def create_shots(image, generator):
    moved = (crop_fraction(image, *generator.uniform(0, 0.08, 2), 0.92) for _ in range(5))
    return [ImageEnhance.Brightness(shot).enhance(0.5 + 0.18 * index) for index, shot in enumerate(moved)]


def create_video(image, generator, frame_count=60):
    phases, times = generator.uniform(0, 6, (2, 1)), np.linspace(0, 5, frame_count)
    frames = [crop_fraction(image, *offset, 0.7) for offset in (0.15 + 0.14 * np.sin(phases + times * [[1], [0.6]])).T]
    return [Image.fromarray(generator.normal(np.asarray(frame), 2).clip(0, 255).astype(np.uint8)) for frame in frames]


def repeat_sources(sources, create_copies, shuffle=True):
    """Return the copies of every source, and each copy's source index."""
    generator = np.random.default_rng(0)
    pairs = [(copy, index) for index, source in enumerate(sources) for copy in create_copies(source, generator)]
    order = generator.permutation(len(pairs)) if shuffle else range(len(pairs))
    return [pairs[index][0] for index in order], np.array([pairs[index][1] for index in order])
