"""`tailwise serve` against `predict` and against a plain FastAPI handler around the probe. All traffic is on loopback.

python benchmarks/serving.py speed RUN IMAGES [--probe-size 224] [--count 160]
python benchmarks/serving.py overload RUN IMAGES [--seconds 600]
python benchmarks/serving.py export RUN IMAGES [--count 40]

IMAGES is a directory of class directories.
"""

import argparse
import http.client
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import tailwise

CLIENT_COUNT = 16
OVERLOAD_CLIENT_COUNT, OVERLOAD_FILE_COUNT = 32, 32
PEERS = Path(__file__).with_name("peers")


@contextmanager
def start_server(*arguments):
    """Yield the process and port of a server that prints its URL."""
    with psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, int(process.stdout.readline().rpartition(":")[2])
        finally:
            process.terminate()


def encode_files(paths):
    header = b'--tailwise-boundary\r\nContent-Disposition: form-data; name="file"; filename="image"\r\n\r\n'
    return b"".join(header + path.read_bytes() + b"\r\n" for path in paths) + b"--tailwise-boundary--\r\n"


def open_connection(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300))


def post_body(connection, body, route="/predict"):
    """Return the status and the JSON of the response."""
    connection.request("POST", route, body, {"Content-Type": "multipart/form-data; boundary=tailwise-boundary"})
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def measure_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure_throughput(port, paths, route="/predict"):
    """Return the images per second of `CLIENT_COUNT` clients, which send one image in each request."""
    bodies = iter([encode_files([path]) for path in paths])

    def run_client(_):
        with open_connection(port) as connection:
            assert all(post_body(connection, body, route)[0] == 200 for body in bodies)

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        return len(paths) / measure_seconds(lambda: list(pool.map(run_client, range(CLIENT_COUNT))))


def measure_probe_throughput(directory, paths, image_size):
    """Return the throughput of the faster handler. Its head is fitted on few images, which does not change its time."""
    with tempfile.TemporaryDirectory() as root:
        for class_directory in filter(Path.is_dir, directory.iterdir()):
            Path(root, class_directory.name).mkdir()
            for path in sorted(class_directory.iterdir())[:3]:
                Path(root, class_directory.name, path.name).symlink_to(path.resolve())
        head_path = Path(root, "head.npz")
        subprocess.run([sys.executable, PEERS / "probe.py", "train", root, str(image_size), head_path], check=True)
        with start_server(PEERS / "probe_server.py", image_size, head_path) as (_, port):
            measure_throughput(port, paths[:4])
            return max(measure_throughput(port, paths, route) for route in ("/predict", "/predict-async"))


def report_speed(arguments, classifier, paths):
    paths = paths[: arguments.count or 160]
    with start_server("-m", "tailwise", "serve", arguments.run, "--port", 0) as (_, port):
        classifier.predict(paths[:8])
        measure_throughput(port, paths[:8])
        # `predict` is timed without its start-up, which favours it.
        rounds = [
            (len(paths) / measure_seconds(classifier.predict, paths), measure_throughput(port, paths)) for _ in range(2)
        ]
        with open_connection(port) as connection:
            seconds = [
                (
                    measure_seconds(classifier.predictor.predict_batch, [path]),
                    measure_seconds(post_body, connection, encode_files([path])),
                )
                for path in paths[:60]
            ]
    predict_rate, server_rate = np.mean(rounds, 0)
    probe_rate = measure_probe_throughput(arguments.images, paths[: len(paths) // 2], arguments.probe_size)
    print(f"Images per second: predict {predict_rate:.1f}, serve {server_rate:.1f}, plain handler {probe_rate:.1f}")
    print(f"serve has {server_rate / predict_rate:.0%} of predict's and {server_rate / probe_rate:.2f}× the handler's")
    model_seconds, added_seconds = np.median(np.array(seconds)[:, 0]), np.median(np.diff(seconds))
    print(f"One client, medians: the model takes {1e3 * model_seconds:.1f} ms, serve adds {1e3 * added_seconds:.1f} ms")


def report_overload(arguments, classifier, paths):
    paths = paths[:OVERLOAD_FILE_COUNT]
    body, expected = encode_files(paths), classifier.predict(paths)
    field = classifier.manifest.get_task().label_field

    def run_client(port, deadline):
        outcomes = Counter()
        with open_connection(port) as connection:
            while time.monotonic() < deadline:
                try:
                    status, entries = post_body(connection, body)
                    is_right = status == 200 and [entry[field] for entry in entries] == expected
                    outcome = "answered" if is_right else "refused" if status == 503 else "wrong"
                except (OSError, http.client.HTTPException):
                    outcome = "lost"
                    connection.close()
                outcomes[outcome] += 1
                time.sleep(0 if outcome == "answered" else 0.5)
        return outcomes

    with (
        start_server("-m", "tailwise", "serve", arguments.run, "--port", 0) as (process, port),
        ThreadPoolExecutor(OVERLOAD_CLIENT_COUNT) as pool,
    ):
        deadline, megabytes = time.monotonic() + arguments.seconds, []
        clients = [pool.submit(run_client, port, deadline) for _ in range(OVERLOAD_CLIENT_COUNT)]
        for _ in range(10):
            time.sleep(arguments.seconds / 10)
            megabytes.append(round(process.memory_info().rss / 1e6))
        outcomes = sum((client.result() for client in clients), Counter())
    print("Requests:", ", ".join(f"{outcomes[name]:,} {name}" for name in ("answered", "refused", "wrong", "lost")))
    print("The server's resident memory after each tenth, in MB:", *megabytes)


def report_export(arguments, classifier, paths):
    sys.modules["openvino_telemetry"] = None  # Importing OpenVINO would otherwise send a usage event.
    import openvino

    from tailwise.models.runtime import onnxruntime

    with tempfile.TemporaryDirectory() as root:
        classifier.export(path := Path(root, "model.onnx"), review=True)
        session = onnxruntime.InferenceSession(path)
        compiled_model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    count, generator = arguments.count or 40, np.random.default_rng(0)
    for name, size, selected in (
        ("Own size", None, paths[:count]),
        ("12 megapixels", (4000, 3000), paths[: count // 8]),
    ):
        differences, equal_count = [], 0
        for path in selected:
            pixels = np.array(Image.open(path).convert("RGB").resize(size or Image.open(path).size))[None]
            if size:  # Detail at the scale of one pixel, which a resize without antialiasing would keep.
                pixels = pixels.clip(8, 247) - 8 + generator.integers(0, 17, pixels.shape, np.uint8)
            expected, actual = session.run(None, {"image": pixels}), compiled_model(pixels)
            differences.append(np.abs(expected[0] - actual[0]).max())
            equal_count += all(np.array_equal(expected[index], actual[index]) for index in (1, 2))
        print(
            f"{name}: largest difference {max(differences):.1e}, same label and mark for {equal_count}/{len(selected)}"
        )


if __name__ == "__main__":
    reports = {"speed": report_speed, "overload": report_overload, "export": report_export}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("report", choices=reports)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--probe-size", type=int, default=224)
    parser.add_argument("--count", type=int)
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    files = list(np.random.default_rng(0).permutation(sorted(options.images.glob("*/*"))))
    reports[options.report](options, tailwise.load(options.run), files)
