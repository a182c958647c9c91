import gzip
import logging
import re

import numpy as np
import pytest
import torch

from pcode.errors import InputError
from pcode.workloads.data import datasets

HEADER = "length,mass,kind\n"
ROWS = "0.5,1200.25,dog\n-1.5,30.5,cat\n2.25,4.0,dog\n0.001,5.5,cat\n"
CLEAN = HEADER + ROWS
FEATURES, CLASSES = [[0.5, 1200.25], [-1.5, 30.5], [2.25, 4.0], [0.001, 5.5]], [1, 0, 1, 0]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    def load(content, name="my table.csv", test=None, **flags):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        if test:
            (tmp_path / "test.csv").write_text(test)
            flags["test_data"] = str(tmp_path / "test.csv")
        return datasets.build(str(tmp_path / name), flags)

    return load


FORMS = {
    "clean": CLEAN,
    "no header": ROWS,
    "byte-order mark": ROWS.encode("utf-8-sig"),
    "utf-16 tabs": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "spaces": CLEAN.replace(",", "   "),
    "spaces and decimal commas": EUROPEAN.replace(";", " "),
    "decimal commas": EUROPEAN,
    "thousands": EUROPEAN.replace("1200", "1.200"),
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', EUROPEAN).replace(";", ","),
    "sep line": "sep=;\n" + EUROPEAN,
    "titles": "Pets, weighed,\nExported,2024,\n,,\n" + CLEAN,
    "title without header": "Pets\n" + ROWS,
    "wrapped header": CLEAN.replace("mass", '"mass\n(g)"'),
    "comments and blank lines": "# pets\n\n" + CLEAN.replace("cat\n", "cat  # checked\n\n# next\n"),
    "stray spaces": CLEAN.replace(",", " , "),
    "empty outer columns": re.sub(r"(?m)^.+$", r",\g<0>,,", CLEAN),
    "spelling of labels": CLEAN.replace("dog", "DOG", 1).replace("cat", "ｃat.", 1),
    "spelling of numbers": CLEAN.replace("0.001", "1E-3").replace("-", "−").replace("0.5,1", "50%,1"),
    "joined files": CLEAN.replace("2.25", HEADER + "2.25"),
    "pandas index": "," + HEADER + "".join(f"{n},{row}\n" for n, row in enumerate(ROWS.split())),
    "pandas column numbers": "0,1,2\n" + ROWS,
}


@pytest.mark.parametrize("name", ["table.csv", "table.txt"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_result(load, form, name):
    data = load(FORMS[form], name)
    assert data.train.inputs.tolist() == FEATURES and data.train.targets.tolist() == CLASSES
    assert (data.input_shape, data.n_classes, data.test, data.train.targets.dtype) == ((2,), 2, None, torch.int64)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("30.5", ""), "line 3, column 2 (mass): the cell is empty"),
        (CLEAN.replace("30.5,cat", "30.5,"), "line 3, column 3 (kind): the cell is empty"),
        (CLEAN.replace("30.5,cat", "30.5,NA"), "line 3, column 3 (kind): 'NA' marks a missing value"),
        ("# a\n\n" + CLEAN.replace("4.0", "4.o"), "line 6, column 2 (mass): '4.o' is not a number"),
        (CLEAN.replace("30.5", "inf"), "line 3, column 2 (mass): 'inf' is not a number"),
        (CLEAN.replace("-1.5", "#N/A"), "line 3, column 1 (length): '#N/A' marks a missing value"),
        (ROWS.replace("1200.25", "heavy"), "line 1, column 2: 'heavy' is not a number"),
        (ROWS.replace("0.5,1200.25", "?,heavy"), "line 1, column 1: '?' marks a missing value"),
        (CLEAN.replace("30.5", "30,5"), "line 3: the table has 3 columns, but this row has 4"),
        (CLEAN.replace(".", ","), "line 1: the header names 3 columns, but most rows have 5"),
        (CLEAN.replace("30.5", '"3,500"'), "line 3, column 2 (mass): '3,500' may mean 3500 or 3.5"),
        ("a;y\n1.200;0\n800;1\n", "line 2, column 1 (a): '1.200' may mean 1200 or 1,2"),
        ("a,y\n1,$5.10\n2,$6.20\n", "line 2, column 2 (y): '$5.10' is not a number"),
        (CLEAN + "1.251,1240.25,Total\n", "line 6: 'Total' looks like a summary"),
        ("kind,a,y\ncat,1,0\ndog,2,1\n", "line 2, column 1 (kind): 'cat' is not a number. Features must be numbers"),
        ("".join(f"{n},{n} kg\n" for n in range(30)), "are not numbers and hardly repeat"),
        ("0,1,2,3,4\n5,0,0,9,1\n7,0,3,0,0\n", "line 1: 0, 1, 2, ... may be a header or a sample"),
        ("1\n2\n3\n", "has only a target column"),
        (HEADER, "has no column of numbers"),
        ("", "holds no samples"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "it is damaged"),
        (b"PK\x03\x04\x00\x00", "not in a format that pcode reads"),
    ],
)
def test_faults_name_the_file_the_line_and_the_cause(load, content, message):
    with pytest.raises(InputError, match=rf"my table\.csv.*{re.escape(message)}"):
        load(content)


def test_a_long_table_is_exact_and_its_faults_are_placed(load):
    table = np.random.default_rng(0).standard_normal((25_000, 3))
    lines = [",".join(map(repr, row)) for row in table.tolist()]
    data = load("\n".join(lines))
    assert np.array_equal(data.train.inputs, table[:, :2]) and np.array_equal(data.train.targets, table[:, 2])
    lines[23_456] = "1,,2"
    with pytest.raises(InputError, match="line 23457, column 2"):
        load("\n".join(lines))


@pytest.mark.parametrize("column", ["y", " Y", "1", 1, "-3"])
def test_the_target_is_chosen_by_name_or_number(load, column):
    data = load("y,a,b\n0.5,1,2\n1.5,3,4\n", target_column=column)
    assert data.train.inputs.tolist() == [[1, 2], [3, 4]] and data.train.targets.tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (CLEAN, {"target_column": "kindd"}, "Did you mean kind"),
        (CLEAN, {"target_column": "0"}, "numbered from 1 to 3"),
        (ROWS, {"target_column": "kind"}, "has no header"),
        (CLEAN.replace("mass", "kind"), {"target_column": "kind"}, "2 columns named kind"),
        (CLEAN, {"task": "regression"}, "--task regression needs numbers"),
        (CLEAN.replace("cat", "dog"), {}, "needs two classes"),
        (CLEAN, {"test": CLEAN, "test_fraction": 0.5}, "Set only one"),
        (CLEAN, {"test": CLEAN.replace("cat", "cow")}, "lacks: cow"),
        (CLEAN, {"test": CLEAN.replace("mass", "age")}, "differs in: age, mass"),
        (CLEAN, {"test": "1,dog\n"}, "has 2 columns"),
        (CLEAN, {"test_data": "nowhere.csv"}, "--test_data nowhere.csv does not exist"),
    ],
)
def test_flags_that_do_not_fit_the_table(load, content, flags, message):
    with pytest.raises(InputError, match=message):
        load(content, **flags)


@pytest.mark.parametrize(
    ("values", "task", "n_classes", "targets"),
    [
        ([1, -1, 1], None, 2, [1, 0, 1]),
        ([10, 2, 7, 2], None, 3, [2, 0, 1, 0]),
        ([*range(1, 31)] * 2, None, 30, [*range(30)] * 2),
        ([*range(0, 60, 2)] * 2, None, None, [*range(0, 60, 2)] * 2),
        ([0.5, 1, 1], None, None, [0.5, 1, 1]),
        ([0.5, 1, 1], "classification", 2, [0, 1, 1]),
        ([1, -1, 1], "regression", None, [1, -1, 1]),
        (["a", "A", "a"], None, 2, [1, 0, 1]),
    ],
)
def test_the_task_is_inferred_aloud_unless_it_is_given(load, caplog, values, task, n_classes, targets):
    with caplog.at_level(logging.INFO, "pcode"):
        data = load("".join(f"0.5,{value}\n" for value in values), task=task)
    assert (data.n_classes, data.train.targets.tolist()) == (n_classes, targets)
    assert (f"as {'classification' if n_classes else 'regression'}" in caplog.text) == (task is None)


@pytest.mark.parametrize("test", ["Kind,mass,length\ndog,2,1\n", "1,2,dog\n"])
def test_a_test_table_shares_the_columns_and_classes(load, test):
    data = load(CLEAN, test=test)
    assert data.test.inputs.tolist() == [[1, 2]] and data.test.targets.tolist() == [1]


def test_standardizing_uses_only_the_training_rows(load):
    data = load("".join(f"{n**2},7,{n}.5\n" for n in range(20)), standardize=True, test_fraction=0.25)
    seen, held = (data.train.labels - 0.5) ** 2, (data.test.labels - 0.5) ** 2
    assert len(held) == 5 and sorted([*seen, *held]) == [n**2 for n in range(20)]
    assert np.allclose(data.test.inputs[:, 0], (held - seen.mean()) / seen.std())
    assert not data.train.inputs[:, 1].any()
