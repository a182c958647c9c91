import gzip
import io
import logging
import re

import numpy as np
import pandas as pd
import pytest
import torch

import pcode
from pcode.datasets import datasets
from pcode.errors import InputError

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
    "title with a number": "Pets, 2024, weighed\n" + CLEAN,
    "title without header": "Pets\n" + ROWS,
    "units": HEADER + "cm,g,-\n" + ROWS,
    "units in brackets": HEADER + "(cm),(g),(none)\n" + ROWS,
    "spaces and tabs": re.sub(r"(?m)^([^,]*),(.*),", r"\1 \2\t", CLEAN),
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
        (CLEAN.replace("30.5,cat", ","), "line 3, column 2 (mass): the cell is empty"),
        (HEADER + "lost,lost,cow\n" + ROWS, "line 2, column 1 (length): 'lost' is not a number"),
        ("Ann,NA,NA\nBo,1,0\nCy,2,1\nDi,3,0\n", "line 1, column 2: 'NA' marks a missing value"),
        ("Ann,4\nBo,1,0\nCy,2,1\nDi,3,0\n", "line 1: the table has 3 columns, but this row has 2"),
        ("name,age,y\nAnn,unknown,no\nBo,1,yes\nCy,2,yes\n", "line 2, column 2 (age): 'unknown' is not"),
        ("2019,2020,2021\n2400,1700,2100\n1500,2600,1900\n", "line 1: 2019, 2020, 2021, ... may be a header"),
        ("<0.1,new\n1.5,a\n2.5,b\n", "line 1, column 1: '<0.1' is not a number"),
        ("region,2020\n" + "north,1.5\nsouth,2.5\n" * 3, "line 1: region, 2020, ... may be a header"),
        ("0,1,2\n5,0,1\n7,3,0\n", "line 1: 0, 1, 2, ... may be a header or a sample"),
        ("a,y,id\n0.5,1,7\n1.5,0,9\n", "the last column, id, holds ids"),
        ("id,a,y\n1,2,0.5\n2,3,1.5\nTotal,5,2\n", "line 4: 'Total' looks like a summary"),
        ("".join(f"{n},0.5,{n // 6}\n" for n in range(12)), "column 1 counts the rows, which are sorted by class"),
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
        ("".join(f"{n},{n} kg\n" for n in range(30)), "are not numbers and hardly repeat"),
        ("0,1,2,3,4\n5,0,0,9,1\n7,0,3,0,0\n", "line 1: 0, 1, 2, ... may be a header or a sample"),
        ("1\n2\n3\n", "has only a target column"),
        (HEADER, "holds no rows below its header"),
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
    lines[23_456] = "1,2,3,4"
    with pytest.raises(InputError, match="line 23457: the table has 3 columns, but this row has 4"):
        load("\n".join(lines))


@pytest.mark.parametrize("line", ["", "# a remark", ",,", "a,b,y", "% more"])
@pytest.mark.parametrize("form", ["{},{},{}", "{} {}  {}", "{},{},{},,"])
def test_a_long_table_is_read_like_a_short_one(load, line, form):
    rows = [form.format(n, -n / 4, n % 2) for n in range(700)]
    lines = [form.format(*"aby"), *rows[:600], form.format(*"aby") if line == "a,b,y" else line, *rows[600:]]
    for content in ("\n".join(lines), "\n".join(lines[:601]) + "\n"):
        inputs = load(content).train.inputs.tolist()
        assert inputs == [[n, -n / 4] for n in range(700 if content[-1] != "\n" else 600)]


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


WHOLE = np.array([[7, 4, 1], [3, 5, 0], [6, 2, 1], [9, 8, 0]])
FRAME = pd.DataFrame(WHOLE, columns=["a", "b", "y"])
WRITTEN = {
    "pandas, unnamed": pd.DataFrame(WHOLE).to_csv(),
    "pandas, saved twice": FRAME.to_csv().replace(",a", "Unnamed: 0,a"),
    "write.table": '"a" "b" "y"\n' + "".join(f'"r{i}" {a} {b} {y}\n' for i, (a, b, y) in enumerate(WHOLE)),
    "write.table, unquoted": "a\tb\ty\n" + "".join(f"{i}\t{a}\t{b}\t{y}\n" for i, (a, b, y) in enumerate(WHOLE, 1)),
    "write.csv": '"","a","b","y"\n' + "".join(f'"{i}",{a},{b},{y}\n' for i, (a, b, y) in enumerate(WHOLE, 1)),
    "savetxt": "# a b y\n" + "".join(f"{a:.18e} {b:.18e} {y:.18e}\n" for a, b, y in WHOLE),
}


@pytest.mark.parametrize("form", WRITTEN)
def test_what_pandas_r_and_numpy_write(load, form):
    data = load(WRITTEN[form])
    assert data.train.inputs.tolist() == WHOLE[:, :2].tolist() and data.train.targets.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
def test_parquet_and_workbooks(tmp_path, suffix):
    frame, path = pd.read_csv(io.StringIO(CLEAN)), tmp_path / f"pets.{suffix}"
    frame.to_parquet(path) if suffix == "parquet" else frame.to_excel(path, startrow=2, startcol=1, index=False)
    data = datasets.build(str(path), {})
    assert data.train.inputs.tolist() == FEATURES and data.train.targets.tolist() == CLASSES
    frame.loc[1, "mass"] = None
    frame.to_parquet(path) if suffix == "parquet" else frame.to_excel(path)
    with pytest.raises(InputError, match=r"line 3, column \d \(mass\)"):
        datasets.build(str(path), {})
    path.write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match="Cannot read"):
        datasets.build(str(path), {})


def test_text_columns_become_one_hot_features_and_others_can_be_dropped(load, caplog):
    table = "name,colour,mass,y,note\nAnn,red,1,0,\nBo,Blue,2,1,late\nCy,RED ,3,0,\nDi,?,4,1,\n"
    data = load(table, test="colour,mass,y\ngreen,5,1\nblue,6,0\n", drop_columns=["name", "5"])
    assert data.train.inputs.tolist() == [[0, 0, 1, 1], [0, 1, 0, 2], [0, 0, 1, 3], [1, 0, 0, 4]]
    assert data.test.inputs.tolist() == [[0, 0, 0, 5], [0, 1, 0, 6]]
    assert "colour (3)" in caplog.text and "1 rows have a colour that training lacks" in caplog.text


@pytest.mark.parametrize("header", ["cap,smell,kind\n", ""])
def test_a_table_of_words_alone(load, header):
    data = load(header + "x,a,e\nb,n,p\nx,n,p\nb,a,e\n")
    assert data.train.inputs.tolist() == [[0, 1, 1, 0], [1, 0, 0, 1], [0, 1, 0, 1], [1, 0, 1, 0]]


@pytest.mark.parametrize("cell", ["Customer {}", "{} kg", "2024-01-{:02}"])
def test_a_column_of_names_amounts_or_dates_is_not_taken_for_categories(load, cell):
    with pytest.raises(InputError, match=r"--drop_columns|is not a number"):
        load("a,b,y\n" + "".join(f"{cell.format(n % 28 + 1)},0.5,{n % 2}\n" for n in range(50)))


def test_plus_and_minus_are_labels(load):
    assert load("a,y\n1,-\n2,+\n3,-\n").train.targets.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("content", "rows", "notice"),
    [
        ("tag,a\n#1,2\nx,3\n#1,3\ny,3\nx,4\n", 5, "taken for samples (lines 2, 4)"),
        ("tag,a\n#x,2\nx,3\n# y,3\ny,3\nx,4\n", 3, "left out (lines 2, 4)"),
        ("tag,a\n1,2\n#0,3\n0,3\n1,4\n", 3, "left out (line 3)"),
        ("tag,a\n#f00,2\n#0f0,3\n#f00,3\n#0f0,5\n", 4, ""),
    ],
)
def test_a_whole_row_after_a_hash_is_never_dropped_in_silence(load, caplog, content, rows, notice):
    assert len(load(content, target_column="tag").train) == rows
    assert notice in caplog.text


@pytest.mark.parametrize(
    ("name", "cell", "is_id"),
    [
        ("Customer_ID", "{}7", True),
        ("userId", "u{}", True),
        ("row", "{}", True),
        ("Id", "{}.5", False),
        ("acid", "{}7", False),
        ("body mass index", "{}7", False),
        ("year", "20{:02}", False),
    ],
)
def test_ids_are_left_out_aloud_unless_they_are_kept(load, caplog, name, cell, is_id):
    content = f"{name},a,y\n" + "".join(f"{cell.format(n)},0.5,{n % 2}\n" for n in range(12))
    data = load(content, test=content)
    assert data.train.inputs.shape[1] == data.test.inputs.shape[1] == 2 - is_id
    assert (f"leaving out the ids in {name}" in caplog.text) == is_id
    assert load(content, keep_ids=True).input_shape[0] > 1


@pytest.mark.parametrize(
    "header", ["400,410,420,430", "2019,2020,2021,2022", "2019,2020,2021,y", "2022,2021,2020,2019"]
)
def test_a_header_of_numbers_is_no_sample(load, header):
    table = np.random.default_rng(0).standard_normal((20, 4))
    data = load("\n".join([header, *(",".join(map(repr, row)) for row in table.tolist())]))
    assert np.array_equal(data.train.inputs, table[:, :3])


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("mark", ",;|")
def test_a_cell_may_hold_another_separator(load, separator, mark):
    rows = [[str(20 + n % 3), "1.5", mark.join("abcde" if n % 2 else "bcdef"), str(n % 2)] for n in range(12)]
    data = load(pd.DataFrame(rows).to_csv(sep=separator, header=False, index=False))
    assert data.train.inputs.tolist() == [[20 + n % 3, 1.5, n % 2, 1 - n % 2] for n in range(12)]


@pytest.mark.parametrize(
    ("content", "flags", "inputs"),
    [
        ("a;y\n1.200;0\n800;1\n", {"decimal_mark": ","}, [[1200], [800]]),
        ("a;y\n1.200;0\n800;1\n", {"decimal_mark": "."}, [[1.2], [800]]),
        ("a:y\n1:0\n2:1\n", {"separator": ":"}, [[1], [2]]),
        ("0,1,2,3,4\n5,0,0,9,1\n7,0,3,0,0\n", {"header": True}, [[5, 0, 0, 9], [7, 0, 3, 0]]),
        ("0,1,2,3,4\n5,0,0,9,1\n", {"header": False}, [[0, 1, 2, 3], [5, 0, 0, 9]]),
        ("1990,2000,y\n1,2,0\n3,4,1\n", {"header": True}, [[1, 2], [3, 4]]),
    ],
)
def test_flags_settle_what_is_ambiguous(load, content, flags, inputs):
    assert load(content, **flags).train.inputs.tolist() == inputs


def test_a_run_that_diverges_on_raw_features_suggests_standardizing(tmp_path, caplog):
    (path := tmp_path / "raw.csv").write_text(
        "a,income,y\n" + "".join(f"{n % 3},{9000 + n**2},{n / 7}\n" for n in range(30))
    )
    assert pcode.run(data=path, arch="linear_regression", num_epochs=50).status == "diverged"
    assert "Try --standardize True" in caplog.text


def test_typed_parquet_columns_read_as_their_text_does(tmp_path):
    frame = pd.DataFrame(
        {
            "small": np.array([3, -7, 100, 2], np.int8),
            "single": np.array([0.5, 1.125, -2, 8], np.float32),
            "flag": [True, False, False, True],
            "nullable": pd.array([4, 9, 1, 1], "Int64"),
            "spelt": ["1.5", "2", "30", "4"],
            "colour": pd.Categorical(["red", "blue", "Red ", "blue"]),
            "kind": ["dog", "cat", "dog", "cat"],
        }
    )
    frame.to_parquet(path := tmp_path / "pets.parquet")
    data = datasets.build(str(path), {})
    assert data.train.inputs.tolist()[:2] == [[3, 0.5, 1, 4, 1.5, 0, 1], [-7, 1.125, 0, 9, 2, 1, 0]]
    frame.to_csv(tmp_path / "pets.csv", index=False)
    assert torch.equal(data.train.inputs, datasets.build(str(tmp_path / "pets.csv"), {}).train.inputs)
    pd.DataFrame(np.arange(12.0).reshape(4, 3)).rename(columns=str).to_parquet(path)
    assert datasets.build(str(path), {}).train.inputs.tolist() == [[0, 1], [3, 4], [6, 7], [9, 10]]
    with pytest.raises(InputError, match="leave --header out"):
        datasets.build(str(path), {"header": False})
