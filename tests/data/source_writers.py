"""Writers of one small data set in every supported format, for the tests and the format benchmark.

Each writer takes a directory, uint8 grey images (count, height, width) and their labels, and returns the source.
"""

import csv
import io
import json
import zipfile
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

BOXES = [(2, 4, 14, 12), (16, 10, 28, 30)]
"""The boxes of every image, which must be at least 32 pixels on a side."""


def write_csv(path, rows, separator=",", encoding="utf-8", **options):
    csv.writer(text := io.StringIO(), delimiter=separator, **options).writerows(rows)
    return write_file(path, text.getvalue().encode(encoding))


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_xlsx(path, rows):
    import openpyxl

    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.create_sheet("Notes").append(["Collected in May"])
    workbook.save(path)
    return path


def format_ods_row(row):
    cells = (f'<t:table-cell o:value-type="string"><x:p>{escape(cell)}</x:p></t:table-cell>' for cell in row)
    return f"<t:table-row>{''.join(cells)}</t:table-row>"


def write_ods(path, rows_xml):
    prefixes = {"o": "office", "t": "table", "x": "text"}
    namespaces = " ".join(
        f'xmlns:{key}="urn:oasis:names:tc:opendocument:xmlns:{prefixes[key]}:1.0"' for key in prefixes
    )
    body = f'<o:body><o:spreadsheet><t:table t:name="Sheet1">{rows_xml}</t:table></o:spreadsheet></o:body>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("content.xml", f"<o:document-content {namespaces}>{body}</o:document-content>")
    return path


def encode_image(image, image_format="PNG", **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file := io.BytesIO(), image_format, **options
    )
    return file.getvalue()


def encode_tiff(array, **options):
    import tifffile

    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def encode_dicom(array, photometric="MONOCHROME2", compressed=None, **attributes):
    """`compressed` is a pair of a transfer syntax and the encoded frame."""
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(array, photometric, 8 * array.itemsize)
    if compressed:
        dataset.file_meta.TransferSyntaxUID = compressed[0]
        dataset.PixelData = pydicom.encaps.encapsulate([bytes(compressed[1])])
        dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = attributes.pop("TransferSyntaxUID", dataset.file_meta.TransferSyntaxUID)
    dataset.update(attributes)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def encode_png16(array):
    import imagecodecs

    return bytes(imagecodecs.png_encode(array))


def write_images(directory, images):
    return [
        write_file(directory / f"img{index:05}.png", encode_image(image)).name for index, image in enumerate(images)
    ]


def create_directory_writer(suffix, encode):
    def write_class_directories(root, images, labels):
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            write_file(root / label / f"img{index:05}{suffix}", encode(image))
        return root

    return write_class_directories


def create_table_writer(name, write_rows):
    def write_label_table(root, images, labels):
        return write_rows(
            root / name, [("image", "label"), *zip(write_images(root / "images", images), labels, strict=True)]
        )

    return write_label_table


def write_json_lines(root, images, labels):
    pairs = zip(write_images(root, images), labels, strict=True)
    return write_file(root / "metadata.jsonl", "\n".join(json.dumps({"file_name": n, "label": c}) for n, c in pairs))


def write_hub_csv(root, images, labels):
    rows = zip(write_images(root / "train", images), labels, strict=True)
    write_csv(root / "train" / "metadata.csv", [("file_name", "label"), *rows])
    return root


def write_parquet(root, images, labels):
    import pyarrow as pa
    import pyarrow.parquet as pq

    cells = [{"bytes": encode_image(image), "path": None} for image in images]
    root.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"image": cells, "label": labels}), root / "train-0.parquet")
    return root / "train-0.parquet"


def write_label_studio_json(root, images, labels):
    tasks = [
        {
            "id": index,
            "data": {"image": f"/data/upload/1/{index:08x}-{name}"},
            "annotations": [{"result": [{"from_name": "kind", "type": "choices", "value": {"choices": [label]}}]}],
        }
        for index, (name, label) in enumerate(zip(write_images(root / "images", images), labels, strict=True))
    ]
    return write_file(root / "export.json", json.dumps(tasks))


def write_label_studio_csv(root, images, labels):
    header = ["annotation_id", "annotator", "kind", "created_at", "id", "image", "lead_time", "updated_at"]
    rows = [
        [index, 1, label, "2026-01-01", index, f"/data/local-files/?d=images%2F{name}", 2.5, "2026-01-01"]
        for index, (name, label) in enumerate(zip(write_images(root / "images", images), labels, strict=True))
    ]
    return write_csv(root / "export.csv", [header, *rows])


def write_box_table(root, images, labels):
    pairs = list(zip(write_images(root / "images", images), labels, strict=True))
    rows = [[name, label, *box] for box in BOXES for name, label in pairs]  # An image's rows are not adjacent.
    return write_csv(root / "boxes.csv", [["image", "label", "xmin", "ymin", "xmax", "ymax"], *rows])


def write_coco(root, images, labels):
    names, classes = write_images(root / "train2017", images), sorted(set(labels))
    content = {
        "images": [{"id": index + 7, "file_name": name} for index, name in enumerate(names)],
        "categories": [{"id": 10 * index, "name": name} for index, name in enumerate(classes)],
        "annotations": [
            {"image_id": index + 7, "category_id": 10 * classes.index(label), "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for index, label in enumerate(labels)
            for x0, y0, x1, y1 in BOXES
        ],
    }
    return write_file(root / "annotations" / "instances_train2017.json", json.dumps(content))


def write_yolo(root, images, labels):
    classes, (height, width) = sorted(set(labels)), images[0].shape[:2]
    for name, label in zip(write_images(root / "images" / "train", images), labels, strict=True):
        lines = [
            f"{classes.index(label)} {(x0 + x1) / 2 / width:.6f} {(y0 + y1) / 2 / height:.6f} "
            f"{(x1 - x0) / width:.6f} {(y1 - y0) / height:.6f}\n"
            for x0, y0, x1, y1 in BOXES
        ]
        write_file(root / "labels" / "train" / f"{name[:-4]}.txt", "".join(lines))
    return write_file(root / "data.yaml", f"train: images/train\nnames: [{', '.join(classes)}]\n")


def write_voc(root, images, labels):
    template = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    for name, label in zip(write_images(root / "JPEGImages", images), labels, strict=True):
        objects = "".join(f"<object><name>{label}</name>{template.format(*box)}</object>" for box in BOXES)
        write_file(
            root / "Annotations" / f"{name[:-4]}.xml", f"<annotation><filename>{name}</filename>{objects}</annotation>"
        )
    return root / "Annotations"


def write_label_studio_boxes(root, images, labels):
    height, width = images[0].shape[:2]
    rectangles = [
        {
            "x": 100 * x0 / width,
            "y": 100 * y0 / height,
            "width": 100 * (x1 - x0) / width,
            "height": 100 * (y1 - y0) / height,
        }
        for x0, y0, x1, y1 in BOXES
    ]
    size = {"from_name": "label", "original_width": width, "original_height": height}
    tasks = [
        {
            "data": {"image": f"/data/local-files/?d={name}"},
            "annotations": [
                {"result": [size | {"value": value | {"rectanglelabels": [label]}} for value in rectangles]}
            ],
        }
        for name, label in zip(write_images(root, images), labels, strict=True)
    ]
    return write_file(root / "export.json", json.dumps(tasks))


def create_deep_bands(image, band_count):
    """Return 12-bit bands of shape (height, width, band_count), each of which scales back to `image`."""
    return np.repeat(np.rint(image * (4095 / 255)).astype(np.uint16)[..., None], band_count, 2)


IMAGE_ENCODERS = {
    "png": (".png", encode_image),
    "png, 12-bit colour": (".png", lambda image: encode_png16(create_deep_bands(image, 3))),
    "tiff, 12-bit colour": (".tif", lambda image: encode_tiff(create_deep_bands(image, 3), photometric="rgb")),
    "tiff, imagej": (".tif", lambda image: encode_tiff(np.stack([image] * 3), imagej=True)),
    "dicom": ("", lambda image: encode_dicom(image.astype(np.uint16), WindowCenter=128, WindowWidth=256)),
}
IMAGE_WRITERS = {
    **{name: create_directory_writer(*encoder) for name, encoder in IMAGE_ENCODERS.items()},
    "csv": create_table_writer("labels.csv", write_csv),
    "xlsx": create_table_writer("labels.xlsx", write_xlsx),
    "ods": create_table_writer("labels.ods", lambda path, rows: write_ods(path, "".join(map(format_ods_row, rows)))),
    "json lines": write_json_lines,
    "metadata.jsonl": lambda *arguments: write_json_lines(*arguments).parent,
    "metadata.csv": write_hub_csv,
    "parquet": write_parquet,
    "label studio json": write_label_studio_json,
    "label studio csv": write_label_studio_csv,
}
BOX_WRITERS = {
    "box table": write_box_table,
    "coco": write_coco,
    "coco directory": lambda *arguments: write_coco(*arguments).parent.parent,
    "yolo": write_yolo,
    "yolo directory": lambda *arguments: write_yolo(*arguments).parent,
    "voc": write_voc,
    "voc directory": lambda *arguments: write_voc(*arguments).parent,
    "label studio boxes": write_label_studio_boxes,
}
