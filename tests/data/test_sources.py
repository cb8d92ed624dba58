"""Class directories, Parquet, Hub addresses and data in memory, as `inspect` sees them."""

import io
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from data.data_helpers import get_findings, read_samples
from helpers import find_real_set, load_digit_pairs, load_photo, run_python, save_image, write_digit_directories
from PIL import Image, ImageEnhance

import tailwise


def test_operating_system_files_are_ignored(tmp_path):
    write_digit_directories(
        tmp_path, {"a": (0, 3), "b/deep/er": (1, 2), ".ipynb_checkpoints": (2, 1), "__MACOSX/a": (3, 1)}
    )
    for name in ("a/._a.jpg", "a/Thumbs.db", ".DS_Store", "b/desktop.ini"):
        (tmp_path / name).write_bytes(b"junk")
    summary = tailwise.inspect(tmp_path)
    assert summary["classes"] == {"a": 3, "b": 2}
    assert not get_findings(summary, "left out")


def test_a_class_may_be_called_train(tmp_path):
    write_digit_directories(tmp_path, {"bus": (0, 2), "train": (1, 3), "car": (2, 2)})
    save_image(tmp_path / "car" / "test_01.jpg", load_photo())
    assert tailwise.inspect(tmp_path)["parts"] == {"train": {"bus": 2, "car": 3, "train": 3}}


def test_split_directories_are_recognised(tmp_path):
    for index, split in enumerate(("Train", "valid", "test")):
        write_digit_directories(tmp_path / split, {"a": (0, 3 - index), "b": (1, 1)}, skip=5 * index)
    splits = tailwise.inspect(tmp_path)["parts"]
    assert {split: counts["a"] for split, counts in splits.items()} == {"train": 3, "validation": 2, "test": 1}


def test_the_audit_names_each_kind_of_fault(tmp_path, run_cli):
    write_digit_directories(
        tmp_path / "train", {"crack": (0, 30), "Cracks": (1, 30), "lone": (2, 1), "[red]x[b]": (3, 3)}
    )
    write_digit_directories(tmp_path / "test", {"crack": (0, 2)}, skip=50)
    directory = tmp_path / "train" / "crack"
    shutil.copy(directory / "0-0.png", directory / "twice.png")
    shutil.copy(directory / "0-1.png", tmp_path / "train" / "Cracks" / "conflict.png")
    shutil.copy(directory / "0-2.png", tmp_path / "test" / "crack" / "leak.png")
    for name, exposure in (("shot", 1), ("darker", 0.7)):
        save_image(directory / f"{name}.jpg", ImageEnhance.Brightness(load_photo()).enhance(exposure))
    (directory / "half.jpg").write_bytes((directory / "shot.jpg").read_bytes()[:1200])
    (directory / "empty.jpg").touch()
    summary = json.loads(run_cli("inspect", tmp_path, "--json").out)
    assert summary["classes"] == {"Cracks": 31, "[red]x[b]": 3, "crack": 33, "lone": 1}
    assert summary["similar_classes"] == [["Cracks", "crack"]]
    expected = {
        "unreadable": ("half.jpg", "empty.jpg"),
        "sets of identical images": ("twice.png",),
        "conflicting": ("conflict.png",),
    }
    expected |= {"more than one part": ("leak.png",), "sets of near-identical": ("darker.jpg",), "too small": ("lone",)}
    for words, names in expected.items():
        assert all(name in " ".join(get_findings(summary, words)) for name in names), words
    assert "[red]x[b]" in run_cli("inspect", tmp_path).out


def test_a_large_set_of_copies_is_truncated_in_the_terminal_alone(tmp_path, run_cli):
    data = write_digit_directories(tmp_path / "data", {"a": (0, 20), "b": (1, 20)})
    for index in range(30):
        shutil.copy(data / "a" / "0-0.png", data / "a" / f"copy{index}.png")
    assert 0 < run_cli("inspect", data).out.count("copy") < 10
    assert get_findings(tailwise.inspect(data), "sets of identical images")[0].count("copy") == 30


def test_conflicting_duplicates_are_found_in_a_real_set():
    assert get_findings(tailwise.inspect(find_real_set("infrared-solar") / "train"), "conflicting")


def create_hub_table(counts):
    cells = []
    for image in (pairs := load_digit_pairs(*counts))[0]:
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        cells.append({"bytes": file.getvalue(), "path": None})
    features = {"img": {"_type": "Image"}, "fine_label": {"names": ["zero", "one"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({"img": cells, "fine_label": pairs[1]}, metadata=metadata)


def test_parquet_in_the_hubs_layout(tmp_path):
    (tmp_path / "data").mkdir()
    for split, counts in (("train", (5, 2)), ("eval", (1, 1))):
        pq.write_table(create_hub_table(counts), tmp_path / "data" / f"{split}-00000-of-00001.parquet")
    assert tailwise.inspect(tmp_path)["parts"] == {"train": {"one": 2, "zero": 5}, "test": {"one": 1, "zero": 1}}
    (tmp_path / "cut.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(ValueError, match="cannot be read as Parquet"):
        tailwise.inspect(tmp_path / "cut.parquet")


def test_a_hub_address_against_a_mock_server(tmp_path):
    pq.write_table(create_hub_table((4, 2)), file := io.BytesIO())
    content, name, commit, request_paths = file.getvalue(), "data/train-0.parquet", "a" * 40, []

    class MockHub(BaseHTTPRequestHandler):
        def do_GET(self):
            request_paths.append(self.path)
            listing = [{"type": "file", "path": name, "size": len(content), "oid": "b" * 40}]
            repository_info = {"id": "lab/digits", "sha": commit, "siblings": [{"rfilename": name}]}
            body = (
                content
                if "/resolve/" in self.path
                else json.dumps(listing if "/tree/" in self.path else repository_info).encode()
            )
            self.send_response(200)
            for header, value in (("Content-Length", len(body)), ("ETag", '"1"'), ("X-Repo-Commit", commit)):
                self.send_header(header, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
        }
        out = run_python(
            "-m",
            "tailwise",
            "inspect",
            "hf://datasets/lab/digits@refs/pr/3/data",
            "--json",
            NO_PROXY="127.0.0.1",
            **environment,
        )
        server.shutdown()
    assert json.loads(out)["classes"] == {"one": 2, "zero": 4}
    assert all("lab/digits" in path for path in request_paths)
    assert any("refs%2Fpr%2F3" in path for path in request_paths)


def test_data_in_memory(tmp_path):
    import datasets
    import torchvision

    images, labels = load_digit_pairs(4, 2)
    tensors = torch.utils.data.TensorDataset(torch.tensor(images)[:, None] / 255, torch.tensor(labels))
    assert tailwise.inspect((images, labels))["classes"] == tailwise.inspect(tensors)["classes"] == {"0": 4, "1": 2}
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["zero", "one"])})
    hub = datasets.Dataset.from_dict({"image": [Image.fromarray(image) for image in images], "label": labels}, features)
    image_folder = torchvision.datasets.ImageFolder(write_digit_directories(tmp_path, {"zero": (0, 4), "one": (1, 2)}))
    for data in (hub, hub.shuffle(0), image_folder, torch.utils.data.Subset(image_folder, range(6))):
        assert tailwise.inspect(data)["classes"] == {"one": 2, "zero": 4}
    with pytest.raises(ValueError, match="uint8"):
        tailwise.inspect((np.random.default_rng(0).normal(size=(2, 8, 8)), [0, 1]))


@pytest.mark.parametrize(
    ("names", "is_similar"),
    [
        *((pair.split("/"), True) for pair in ("scratch/scrach", "crack/carck", "Hot Spot/hot_spot", "café/cafe")),
        *((pair.split("/"), False) for pair in ("Shirt/T-Shirt", "castle/cattle", "grade1/grade2", "type A/type B")),
    ],
)
def test_similar_class_names(names, is_similar):
    assert bool(tailwise.inspect((load_digit_pairs(1, 1)[0], names))["similar_classes"]) == is_similar


@pytest.mark.parametrize("mask_name", ["{}.png", "{}_mask.png", "masks/{}.png"])
def test_masks_beside_their_images_are_left_out(tmp_path, mask_name):
    for label in "ab":
        save_image(tmp_path / label / "leaf.jpg", load_photo())
        save_image(
            tmp_path / label / mask_name.format("leaf"),
            load_photo().convert("L").point(lambda value: 255 * (value > 99)),
        )
    for name in ("twin.jpg", "twin.png"):
        save_image(tmp_path / "a" / name, load_photo().rotate(180))
    summary = tailwise.inspect(tmp_path)
    assert summary["classes"] == {"a": 3, "b": 1}
    assert get_findings(summary, "masks") == [str(tmp_path / label / mask_name.format("leaf")) for label in "ab"]


def test_files_named_by_dotted_ids_are_not_masks_of_each_other(tmp_path):
    save_image(tmp_path / "a" / "1.2.840.1", load_photo(), format="PNG")
    save_image(tmp_path / "a" / "1.2.840.2", Image.new("L", (9, 9)), format="PNG")
    assert len(read_samples(tmp_path)) == 2


def test_negative_class_indices_are_unlabelled(tmp_path):
    import datasets

    images, labels = load_digit_pairs(4, 1)[0], [0, 1, -1, -100, 0]
    tensors = torch.utils.data.TensorDataset(torch.tensor(images), torch.tensor(labels))
    tensors.classes = ["zero", "one"]
    table = create_hub_table((4, 1)).set_column(1, "fine_label", pa.array(labels))
    pq.write_table(table, tmp_path / "a.parquet")
    for data in (tensors, tmp_path / "a.parquet", datasets.Dataset(table)):
        summary = tailwise.inspect(data)
        assert summary["classes"] == {"one": 1, "zero": 2} and len(get_findings(summary, "no label")) == 2
    assert tailwise.inspect((images[:2], [-1, 1]))["classes"] == {"-1": 1, "1": 1}
    tensors.classes = ["zero"]
    with pytest.raises(tailwise.InputError, match="only 1 names"):
        tailwise.inspect(tensors)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX resource limits")
def test_more_shards_than_the_open_file_limit(tmp_path):
    import resource

    table, limits = create_hub_table((1, 1)), resource.getrlimit(resource.RLIMIT_NOFILE)
    for index in range(300):
        pq.write_table(table, tmp_path / f"train-{index:05}.parquet")
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert len(read_samples(tmp_path)) == 600
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_metadata_beside_class_directories_is_used_only_if_it_has_labels(tmp_path):
    write_digit_directories(tmp_path, {"a": (0, 1), "b": (1, 1)})
    for column, expected in (("caption", ["a", "b"]), ("label", ["x", "y"])):
        (tmp_path / "metadata.csv").write_text(f"file_name,{column}\na/0-0.png,x\nb/1-0.png,y\n")
        assert [sample.label for sample in read_samples(tmp_path)] == expected
