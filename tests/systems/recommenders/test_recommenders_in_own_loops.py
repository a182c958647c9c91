"""`pcode.recommenders` against runs."""

import copy

import pytest
import torch
from made_up_ratings import as_text, rows
from made_up_records import GOLDEN, tastes, write_golden, write_parts
from torch.nn import functional as F
from torch.utils.data import DataLoader

import pcode
from pcode.errors import InputError
from pcode.recommenders import NGCF, SequenceDNN, Sequences, Triples, evaluate, load_ratings
from pcode.systems.recommenders import ngcf

SHORT = {"batch_size": 64, "lr": 0.02, "num_epochs": 2, "eval_n_points": 1, "ranking_k": [3, 5]}
OF_NGCF = {
    "embed_dim": 8,
    "ngcf_layers": [8, 4],
    "ngcf_laplacian": "sym",
    "message_dropout": [0.5, 0.2],
    "embed_reg": 0.01,
}
OF_DNN = {
    "embed_dim": 8,
    "hidden_unit": 16,
    "maxlen": 6,
    "activation": "tanh",
    "history_divisor": "length",
    "embed_reg": 0.001,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With both ratings and records."""
    path = tmp_path_factory.mktemp("data")
    (path / "u.data").write_text(as_text(rows()))
    return write_parts(path, tastes())


def whole(dataset):
    return next(iter(DataLoader(dataset, batch_size=len(dataset))))


def mean_loss(model, batch):
    return F.binary_cross_entropy_with_logits(model(*batch[0]), batch[1])


def last_row(result):
    """All of it, and its ranking columns."""
    row = result.metrics.iloc[-1].to_dict()
    return row, {name: row[name] for name in row if "@" in name and name.startswith(("test_", "validation_"))}


@pytest.mark.parametrize("held", [{}, {"validation_fraction": 0.2}])
def test_ngcf_takes_a_runs_weights_and_gives_its_columns(folder, held):
    result, ratings = pcode.run(arch="ngcf", data_dir=folder, **SHORT, **OF_NGCF, **held), load_ratings(folder)
    (row, columns), model = last_row(result), NGCF(ratings, **OF_NGCF, **held)
    model.load_state_dict(result.model().state_dict())
    assert len(columns) == (16 if held else 8)
    assert evaluate(model, ratings, ranking_k=[3, 5]) == columns
    assert evaluate(result.model(), ratings, ranking_k="3,5", **held) == columns
    assert all(module.training for module in model.modules())
    triples = whole(Triples(ratings, **held))
    assert len(triples) == len(model.laplacian.pairs)
    if not held:  # a run draws its fixed negatives before it holds pairs out
        assert model.eval()(triples).mean().item() == pytest.approx(row["train_loss"], rel=1e-5)


@pytest.mark.parametrize("data", ["ratings", "tfrecord"])
def test_the_sequence_model_takes_a_runs_weights_and_gives_its_columns(folder, data):
    source, ranking = (load_ratings(folder), {"ranking_negatives": 20}) if data == "ratings" else (folder, {})
    result = pcode.run(arch="sequence_dnn", data=data, data_dir=folder, **SHORT, **OF_DNN, **ranking)
    (row, columns), model = last_row(result), SequenceDNN(Sequences(source, "val").n_items, **OF_DNN)
    model.load_state_dict(result.model().state_dict())
    assert len(columns) == (8 if ranking else 4)
    for each in (model, result.model()):
        assert evaluate(each, source, ranking_k=[3, 5], **ranking) == columns
    for part, name in {"train": "train", "val": "validation", "test": "test"}.items():
        loss = mean_loss(model, whole(Sequences(source, part, maxlen=6)))
        assert loss.item() == pytest.approx(row[f"{name}_loss"], rel=1e-5)
        assert (loss + model.penalty()).item() == pytest.approx(row[f"{name}_objective"], rel=1e-5)


def test_a_plain_loop_takes_the_steps_of_a_run(folder):
    flags = {"arch": "sequence_dnn", "data": "tfrecord", "data_dir": folder, "dtype": "float64", **OF_DNN}
    flags |= {"true_gradient": True, "stop_criteria": "iteration", "num_iterations": 5, "skip_eval": True}
    examples = Sequences(folder, "train", maxlen=6)
    model = SequenceDNN(examples.n_items, **OF_DNN).double()
    model.load_state_dict(pcode.run(**flags, lr=0).model().state_dict())
    optimizer, (inputs, labels) = torch.optim.Adam(model.parameters(), lr=0.02), whole(examples)
    for _ in range(5):
        optimizer.zero_grad()
        (mean_loss(model, (inputs, labels.double())) + model.penalty()).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), pcode.run(**flags, lr=0.02).model().state_dict())


def test_ngcf_learns_in_a_plain_loop(folder):
    torch.manual_seed(0)
    ratings = load_ratings(folder)
    triples, model = Triples(ratings), NGCF(ratings, embed_dim=8, ngcf_layers=[8])
    optimizer, before = torch.optim.Adam(model.parameters(), lr=0.02), evaluate(model, ratings)
    for epoch in range(10):
        triples.set_epoch(epoch)
        for batch in DataLoader(triples, batch_size=64, shuffle=True):
            optimizer.zero_grad()
            model(batch).mean().backward()
            optimizer.step()
    assert evaluate(copy.deepcopy(model), ratings)["test_recall@20"] > max(0.8, 1.5 * before["test_recall@20"])


def test_the_classes_make_a_problem_for_a_server(folder):
    examples = Sequences(folder, "train", maxlen=6)
    problem = pcode.Problem(SequenceDNN(examples.n_items, **OF_DNN), F.binary_cross_entropy_with_logits, examples)
    flags = {"optimizer": "parameter_server", "n_nodes": 2, "local_optimizer": "adam", "lr": 0.02, "weight_decay": 0}
    first, last = pcode.run(problem=problem, **flags, batch_size=64, num_epochs=2, eval_n_points=1).metrics[
        "train_loss"
    ]
    assert last < 0.9 * first


def test_an_epoch_redraws_only_the_training_negatives(folder):
    ratings = load_ratings(folder)
    assert (ratings.n_users, ratings.n_items) == tuple(len({row[k] for row in rows()}) for k in (0, 1))
    triples, train, test = Triples(ratings), Sequences(ratings, "train"), Sequences(ratings, "test")
    draws = []
    for epoch in (0, 1, 0):
        for each in (triples, train, test):
            each.set_epoch(epoch)
        draws.append((whole(triples), whole(train)[0][1].view(-1, 2), whole(test)[0][1]))
    for first, second, again in list(zip(*draws, strict=True))[:2]:
        assert torch.equal(first, again)
        assert torch.equal(first[:, :-1], second[:, :-1])
        assert (first[:, -1] != second[:, -1]).float().mean() > 0.9
    assert torch.equal(draws[0][2], draws[1][2])
    pairs = set(zip(ratings.users[~ratings.is_test].tolist(), ratings.items[~ratings.is_test].tolist(), strict=True))
    assert {(user, item) for user, item, _ in draws[1][0].tolist()} == pairs
    assert not {(user, negative) for user, _, negative in draws[1][0].tolist()} & pairs


def test_histories_are_padded_in_front(tmp_path):
    examples = Sequences(write_golden(tmp_path), "test", maxlen=GOLDEN["maxlen"], **GOLDEN["features"])
    found = [(history.tolist(), item.item(), label.item()) for (history, item), label in examples]
    assert found == [(r["hist"], r["target_item"][0], r["label"][1]) for r in GOLDEN["files"]["test/part-0"]["records"]]
    assert examples[-1][0][0].tolist() == [0, 0, 2, 6]
    assert Sequences(tmp_path, "val").n_items == 9  # though its own largest is 8


def test_what_cannot_act_or_does_not_fit_is_refused(folder):
    ratings, small = load_ratings(folder), SequenceDNN(5, maxlen=6)
    for call, message in [
        (lambda: NGCF(ratings, lr=0.1), "NGCF does not use lr"),
        (lambda: NGCF(ratings, embed_dim=0), "embed_dim must be"),
        (lambda: Triples(folder), "needs the ratings that load_ratings gives"),
        (lambda: Triples(ratings).set_epoch(-1), "An epoch is a count"),
        (lambda: load_ratings(folder, trans_score=6), "reaches --trans_score 6"),
        (lambda: Sequences(ratings, "validation"), "part must be"),
        (lambda: Sequences(ratings, "train", item_feature="i"), "does not use item_feature"),
        (lambda: Sequences([], "train"), "source must be"),
        (lambda: small(torch.ones(2, 100, dtype=int), torch.ones(2, dtype=int)), "the same maxlen"),
        (lambda: evaluate(small, folder, maxlen=7), "has maxlen 6, not 7"),
        (lambda: evaluate(small, folder, ranking_negatives=5), "does not use ranking_negatives"),
        (lambda: evaluate(small, folder), "record 1: .* --n_items is 5"),
        (lambda: evaluate(small, ratings), "The model has 5 items"),
        (lambda: evaluate(NGCF(ratings), load_ratings(folder, trans_score=2)), "graph does not hold"),
        (lambda: evaluate(NGCF(ratings), ratings, validation_fraction=0.2), "graph does not hold"),
        (lambda: evaluate(torch.nn.Linear(1, 1), ratings), "not a Linear"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_large_batch_of_triples_has_the_same_losses_and_gradients_in_parts(folder, monkeypatch):
    ratings = load_ratings(folder)
    model, triples = NGCF(ratings, **OF_NGCF).eval(), whole(Triples(ratings))

    def losses_and_gradients():
        losses = model(triples)
        return losses, torch.autograd.grad(losses.mean(), list(model.parameters()))

    expected = losses_and_gradients()
    monkeypatch.setattr(ngcf, "TRIPLES_AT_ONCE", len(triples) // 3 - 1)
    torch.testing.assert_close(losses_and_gradients(), expected)


@pytest.mark.parametrize("n_nodes", [1, 7])
def test_scoring_passes_over_the_graph_once_for_each_set_and_size_of_shard(n_nodes, folder, monkeypatch):
    sizes, forward = [], NGCF.forward
    monkeypatch.setattr(NGCF, "forward", lambda model, triples: sizes.append(len(triples)) or forward(model, triples))
    flags = {"batch_size": 2, "micro_batch_size": 2, "stop_criteria": "iteration", "num_iterations": 1}
    pcode.run(arch="ngcf", data_dir=folder, optimizer="all_reduce", n_nodes=n_nodes, **flags, **OF_NGCF)
    assert 2 * max(sizes) >= len(Triples(load_ratings(folder)))
