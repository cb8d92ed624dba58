"""Helpers for the tests of the data package."""

import random

import numpy as np

from tailwise.config.reader import ReaderOptions
from tailwise.data.dataset import decode_dataset
from tailwise.data.decoding import DECODER_VERSION, Preprocessing, decode_images
from tailwise.data.readers.registry import read_source


def get_findings(summary, words):
    return [name for kind, names in summary["findings"].items() if words in kind for name in names]


def read_samples(data, **options):
    return read_source(data, ReaderOptions(**options)).samples


def load_dataset(data, **options):
    return decode_dataset(read_source(data, ReaderOptions(**options)), lambda size: size)


def decode_source(source, size, **fields):
    fields = {"ranges": {}, "decoder_version": DECODER_VERSION, **fields}
    return decode_images([source], Preprocessing(size=size, **fields))[0]


def measure_error(source, expected, **fields):
    """Return the mean absolute difference between the decoded `source` and the grey or RGB `expected`."""
    expected = np.atleast_3d(np.asarray(expected))
    decoded = decode_source(source, expected.shape[:2], **fields)
    assert not decoded.error
    return np.abs(decoded.pixels.astype(float) - expected).mean()


def iter_mutations(original, count, keep_length=False):
    """Yield `count` seeded corruptions of `original`."""
    generator = random.Random(0)
    tokens = [*(bytes([byte]) for byte in b'",\n\0\xff;/[{<-9'), b"", b"null", b"1e999", b"[]"]
    for _ in range(count):
        content = bytearray(original)
        for _ in range(generator.randint(1, 4)):
            index = generator.randrange(len(content) or 1)
            token = generator.choice([*tokens, generator.randbytes(3)])
            content[index : index + (len(token) if keep_length else generator.choice([0, 1, 30]))] = token
        yield bytes(content)
