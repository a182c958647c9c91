"""Tiny, random, valid files in the format of each named data set.

Every writer takes the folder to pass as --data_dir. Those that return something return what they wrote.
"""

import bz2
import contextlib
import gzip
import http.server
import io
import json
import pickle
import struct
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np


def write_mnist(data_dir, train=200, test=40, folder="mnist/MNIST/raw"):
    rng, written = np.random.default_rng(0), {}
    for split, count in (("train", train), ("t10k", test)):
        labels = (np.arange(count) % 10).astype(np.uint8)
        images = rng.integers(128, size=(count, 28, 28), dtype=np.uint8)
        images[np.arange(count), 2 * labels] = 255  # a bright row gives the class away, so that models can learn
        for kind, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            _write(Path(data_dir, folder, f"{split}-{kind}-ubyte.gz"), gzip.compress(header + values.tobytes(), 1))
        written[split] = images, labels
    return written["train"], written["t10k"]


def write_cifar10(data_dir, per_file=16):
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    return _write_cifar(Path(data_dir, "cifar10/cifar-10-batches-py"), names, b"labels", 10, per_file)


def write_cifar100(data_dir, per_file=80):
    return _write_cifar(Path(data_dir, "cifar100/cifar-100-python"), ["train", "test"], b"fine_labels", 100, per_file)


def _write_cifar(folder, names, key, n_classes, count):
    rng, written = np.random.default_rng(0), []
    for name in names:
        rows, labels = rng.integers(256, size=(count, 3072), dtype=np.uint8), rng.integers(n_classes, size=count)
        _write(folder / name, pickle.dumps({b"data": rows, key: labels.tolist()}, protocol=2))
        written.append((rows, labels))
    return written


def write_svhn(data_dir):
    """Only the digit 0, stored as 10, is common enough to outlast the images that are set aside."""
    from scipy.io import savemat

    rng, written = np.random.default_rng(0), {}
    for split, labels in (("train", [10] * 404 + [3]), ("extra", [7] + [10] * 204), ("test", range(1, 11))):
        images, file = rng.integers(256, size=(32, 32, 3, len(labels)), dtype=np.uint8), io.BytesIO()
        savemat(file, {"X": images, "y": np.array(labels, dtype=np.uint8)[:, None]})
        _write(Path(data_dir, f"svhn/{split}_32x32.mat"), file.getvalue())
        written[split] = images
    return written


def write_stl10(data_dir, count=10):
    images = np.random.default_rng(0).integers(256, size=(count, 3, 96, 96), dtype=np.uint8)
    for split in ("train", "test"):
        _write(Path(data_dir, f"stl10/stl10_binary/{split}_X.bin"), images.transpose(0, 1, 3, 2).tobytes())
        _write(Path(data_dir, f"stl10/stl10_binary/{split}_y.bin"), bytes(i % 10 + 1 for i in range(count)))
    return images


def write_femnist(data_dir, n_nodes=36, per_writer=3):
    """Two writers in a file. Odd nodes' writers have one more training sample each."""
    rng = np.random.default_rng(0)
    for node in range(n_nodes):
        for split, count in (("train", per_writer + node % 2), ("test", 1)):
            writers = {
                f"f{node}_{writer}": {
                    "x": (rng.choice([255, 255, 51, 0], size=(count, 784)) / 255).tolist(),
                    "y": rng.integers(62, size=count).tolist(),
                }
                for writer in range(2)
            }
            content = {"users": list(writers), "num_samples": [count] * 2, "user_data": writers}
            name = f"femnist/{split}/all_data_{node}_niid_0_keep_0_{split}_9.json"
            _write(Path(data_dir, name), json.dumps(content).encode())


def write_imagenet_folders(data_dir, train=16, val=4):
    for split, count in (("train", train), ("val", val)):
        for index, (picture, label) in enumerate(_photographs(count)):
            _write(Path(data_dir, split, f"n{label:08}", f"{index:04}.JPEG"), picture)


def write_imagenet_lmdb(data_dir, train=16, val=4, folder="lmdb"):
    """The same pictures, in the same order, as `write_imagenet_folders` gives."""
    for split, count in (("train", train), ("val", val)):
        records = {f"{index:08}".encode(): pair for index, pair in enumerate(_photographs(count))}
        entries = {**records, b"__keys__": list(records), b"__len__": count}
        write_lmdb(Path(data_dir, folder, f"{split}.lmdb"), entries)


def write_lmdb(path, entries):
    import lmdb

    path.parent.mkdir(parents=True, exist_ok=True)
    with lmdb.open(str(path), subdir=False, map_size=2**28) as database, database.begin(write=True) as transaction:
        for key, value in entries.items():
            transaction.put(key, pickle.dumps(value))


def _photographs(count, n_classes=4):
    from PIL import Image

    rng = np.random.default_rng(count)
    for index in range(count):
        image, file = Image.fromarray(rng.integers(256, size=(48, 40 + index % 30, 3), dtype=np.uint8)), io.BytesIO()
        image.convert("L" if index == 1 else "RGB").save(file, "JPEG")  # ImageNet has grey pictures too
        yield file.getvalue(), index * min(n_classes, count) // count


def write_ptb(data_dir, lines=400):
    for split, count in (("train", lines), ("valid", lines // 4), ("test", lines // 4)):
        _write(Path(data_dir, f"ptb/ptb.{split}.txt"), _sentences(count))


def write_wikitext2(data_dir, lines=400):
    """Each line is ten tokens, its <eos> included."""
    for split, count in (("train", lines), ("valid", lines // 4), ("test", lines // 4)):
        _write(Path(data_dir, f"wikitext2/wikitext-2/wiki.{split}.tokens"), _sentences(count))


def _sentences(count):
    words = ["The", "the", "node", "sends", "a", "model", "to", "its", "neighbour", "N", "<unk>", "@-@", "u.s.", "."]
    lines = np.random.default_rng(count).choice(words, size=(count, 9))
    return "".join(f" {' '.join(line)} \n" for line in lines).encode()


LIBSVM_SETS = {
    "a9a": ("a9a", "a9a.t", 123),
    "w8a": ("w8a", "w8a.t", 300),
    "rcv1": ("rcv1_test.binary.bz2", "rcv1_train.binary.bz2", 47236),
    "epsilon": ("epsilon_normalized.bz2", "epsilon_normalized.t.bz2", 2000),
}


def write_libsvm_set(data_dir, name, train=40, test=8):
    """Returns the dense rows and the ±1 labels of each split. No row uses the last feature."""
    rng, written = np.random.default_rng(0), []
    *files, width = LIBSVM_SETS[name]
    for file, count in zip(files, (train, test), strict=True):
        rows, labels = np.zeros((count, width)), np.resize([1, -1], count)
        for row in rows:
            row[rng.choice(width - 1, 10, replace=False)] = rng.standard_normal(10)
        text = libsvm_text(rows, labels).encode()
        _write(Path(data_dir, name, file), bz2.compress(text) if file.endswith(".bz2") else text)
        written.append((rows, labels))
    return written


def libsvm_text(rows, labels):
    return "".join(
        f"{label:+} {' '.join(f'{column + 1}:{row[column]}' for column in np.flatnonzero(row))}\n"
        for row, label in zip(rows, labels, strict=True)
    )


def write_tomshardware(data_dir, count=100, n_features=3):
    table, file = np.random.default_rng(0).integers(1000, size=(count, n_features + 1)) / 2, io.BytesIO()
    np.savetxt(file, table, fmt="%g", delimiter=",")
    _write(Path(data_dir, "tomshardware/TomsHardware.data"), file.getvalue())
    return table


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


@contextlib.contextmanager
def mirror_of(folder):
    """Serve a folder on the loopback address. Gives its `url`, for --data_mirror, and the `requests` so far."""
    requests, faults = [], []  # each fault spoils one answer: a status, or "cut" for half a file

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=str(folder))

        def do_GET(self):
            requests.append(self.path)
            fault = faults.pop(0) if faults else None
            if fault == "cut":
                with self.send_head() as file:
                    self.wfile.write(file.read(3))
            elif fault:
                self.send_error(fault)
            else:
                super().do_GET()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", requests=requests, faults=faults)
        finally:
            server.shutdown()
            thread.join()
