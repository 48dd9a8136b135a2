"""The parts of `kvdelta eval` that need no trained model, and the command on tiny checkpoints."""

import dataclasses
import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest
from zoo import PROSE

from kvdelta.cli import tables
from kvdelta.fitting.recipes import RECIPES
from kvdelta.io import files
from kvdelta.tools.evaluation import passages, scoring, tasks, texts
from kvdelta.tools.evaluation.engine import Prediction
from kvdelta.tools.evaluation.intervals import paired_change
from kvdelta.tools.evaluation.recommendation import recommend
from kvdelta.tools.evaluation.report import LeftOut, Method, Outcome, Row


class Characters:
    """A token for each character, and a template that opens a new reply with thinking."""

    def tokenize(self, text):
        return list(map(ord, text))

    def tokenize_markup(self, markup, *, starts_prompt):
        return self.tokenize(markup)

    def start_tokens(self):
        return [1]

    def render(self, messages):
        return "".join(f"<{each['role']}>{each['content']}" for each in messages) + "<assistant><think>"


def text_of(tokens):
    return "".join(map(chr, tokens))


@pytest.mark.parametrize(("length", "count"), [(900, 16), (4096, 4), (40_000, 120)])
def test_every_answer_stands_once_in_its_context(length, count):
    first, second = passages.of_text(Characters(), "t", "~" * 100_000, length, 2, count)
    assert [first, second] == passages.of_text(Characters(), "t", "~" * 100_000, length, 2, count)
    assert first.questions != second.questions and len(first.continuation) == 65
    context = text_of(first.context)
    assert len(context) == length and context.startswith("<user>") and context.endswith("exactly.<assistant>")
    assert context.count("~") > 0.4 * length
    asked = [[each.task for each in first.questions].count(task) for task in tasks.TASKS]
    assert asked == [count if length > 900 else 2] * 3
    for task, tokens, positions in first.questions:
        reply, answer = text_of(tokens).strip(), text_of(tokens[at] for at in positions)
        if task == "chains":
            links = [line.split(" = ") for line in reply.splitlines()]
            names = [links[0][0], *(value for _, value in links)]
            assert [name for name, _ in links] == names[:-1]
            assert answer.split() == names[1:]
            for name, value in itertools.pairwise(names):
                assert re.findall(rf"\n{name} = (\w+)\n", context) == [value]
        else:
            key = reply.removesuffix(answer).rpartition("(")[2]
            assert re.findall(rf'{key}([^"\n]*?)(?:"|\.\n)', context) == [answer]


def test_the_fit_sees_none_of_the_scored_text():
    scored = {line for line in texts.by_name([])["built-in"].splitlines() if len(line.strip()) > 50}
    fitted = {line for piece in texts.for_fitting() for line in piece.splitlines()}
    assert len(scored) > 1000 and len(scored & fitted) < 3


def test_an_interval_covers_the_true_change_at_its_level():
    """Questions are drawn that only the exact cache gets right, that only the other does, or on which they agree."""
    chance = np.random.default_rng(0)
    for count, shares in itertools.product((16, 48, 192), ((0.02, 0.02), (0.1, 0.01), (0.3, 0.15), (0.9, 0))):
        drawn, times = np.unique(chance.multinomial(count, [*shares, 0], 600)[:, :2], axis=0, return_counts=True)
        intervals = np.array([paired_change(lost, gained, count) for lost, gained in drawn])
        true = shares[1] - shares[0]
        assert times[(intervals[:, 0] <= true) & (true <= intervals[:, 1])].sum() >= 0.92 * 600
    # With no changed answer the ends are z^2 / (n + z^2). Whether 0 is inside is McNemar's test.
    assert paired_change(0, 0, 48) == (-0.074, 0.074)
    assert paired_change(4, 0, 48)[1] < 0 < paired_change(3, 0, 48)[1]
    assert paired_change(16, 0, 16)[0] == -1


def test_the_kl_of_two_lists_is_a_close_lower_bound():
    chance = np.random.default_rng(0)
    for noise in (0.3, 1, 10):
        logits = 4 * chance.standard_normal(2000)
        p, q = (x - np.logaddexp.reduce(x) for x in (logits, logits + noise * chance.standard_normal(2000)))
        whole = scoring.compare(Prediction(p), Prediction(q), 0)
        listed = scoring.compare(*(Prediction(x[top], top) for x in (p, q) for top in [x.argsort()[-100:]]), 0)
        assert whole.kl == pytest.approx(np.exp(p) @ (p - q)) and whole.extra_loss == p[0] - q[0]
        assert listed.kl <= whole.kl and listed.agrees == whole.agrees
        assert noise == 10 or (listed.kl > 0.9 * whole.kl and 0.9 < listed.coverage < 1)


def row(name, lost=(0, 0), *, count=48, kl=0.01, turns=0):
    """A row in which the exact cache answers everything, and this method loses so many of each of two tasks."""

    def outcome(lost, size):
        answers = {task: [at >= n for at in range(count)] for task, n in zip(("facts", "copies"), lost, strict=True)}
        return Outcome(answers, [scoring.Comparison(kl, 1, True, None)] * 2, 8000, size)

    bits = float(name.partition("@")[2] or 16)
    method = Method(f"{name}, turns" if turns else name, bits, name if "@" in name else None, turns)
    return Row.of("t", 4096, method, [outcome((0, 0), 16_000)], [outcome(lost, int(1000 * bits))])


@pytest.mark.parametrize(
    ("changed", "flag", "said"),
    [
        ([], "1", "16.0x less"),
        ([row("s@1", (0, 3))], "1", "93 of 96"),
        ([row("s@1", (0, 3))], "1", "copies leaves room for a loss of 17%"),
        ([row("s@1", (0, 4))], "2", "s@1 loses copies"),
        ([row("s@1", (2, 2))], "2", "loses the tasks together"),
        ([row("s@1", (9, 0), turns=20)], "2", "s@1, turns loses facts"),
        ([row("s@1", kl=0.2)], "2", "KL of 0.200"),
        ([row("s@1", count=4)], "2", "could lose up to"),
        ([row("s@2", (0, 4))], "1", "96 of 96"),
        ([row("s@1", (9, 0)), row("s@2", (9, 0))], None, "even s@2 loses facts"),
        ([row("s@1", count=4), row("s@2", (9, 0))], None, "too few questions"),
        ([row("another text")], None, "cannot even tell"),
        ([row("another text", (48, 48))], "1", "nothing of chains"),
        ([dataclasses.replace(row("s@1", turns=20), bytes=4000)], "1", "4.0x less"),
    ],
)
def test_the_smallest_rate_without_an_objection_is_recommended(changed, flag, said):
    rows = [row("exact"), *(row(name, turns=turns) for name in ("s@2", "s@1") for turns in (0, 20))]
    rows = list({each.method: each for each in (*rows, *changed)}.values())
    chosen = recommend(rows, flags := {"s@2": "2", "s@1": "1"}, [LeftOut("t", 4096, "chains", 0, 48)])
    assert chosen.flag == flag and said in chosen.summary
    untested = [dataclasses.replace(each, tasks={}, all_tasks=None) for each in rows]
    assert recommend(untested, flags, []).flag is None


def test_both_tables_fit_a_narrow_terminal():
    wide = row("sequential@0.25", (20, 20), count=64)
    wide = dataclasses.replace(wide, tasks=wide.tasks | {"chains": wide.all_tasks}, restore_tokens_per_second=1e5)
    for headings, cells in (
        table([dataclasses.replace(wide, method="exact"), wide]) for table in (tables.answers, tables.fidelity)
    ):
        columns = zip(headings, *cells, strict=True)
        assert sum(max(len(line) for cell in each for line in cell.split("\n")) + 3 for each in columns) <= 81


@pytest.fixture
def evaluate(run, zoo, monkeypatch):
    monkeypatch.setattr("kvdelta.tools.evaluation.run.TURNS", 3)
    Path("<b>.txt").write_text(PROSE, encoding="utf-8")
    common = "--text", "<b>.txt", "--windows", 1
    return lambda *options, model="llama": run("eval", "-m", zoo.folder(model), *common, *options)


def test_a_checkpoints_rates_are_ranked_beside_the_other_quantisers(evaluate, zoo):
    zoo.codec("linear@1")
    before = set(files.data_folder().glob("profiles/*"))
    report = evaluate("--bits", 1, "--bits", 4, "--context", 768, "--chart", "kl.svg", "--json").json()
    rows = {row["method"]: row for row in report["rows"]}
    assert {"FP8", "TurboQuant 3", "TurboQuant 4", "QuantizedCache 2", "QuantizedCache 4"} < rows.keys()
    for name in ("auto@{}", "auto@{}, 3 turns", "linear@{}", "linear@{}, 3 turns"):
        low, high = rows[name.format(1)], rows[name.format(4)]
        assert 0 == rows["exact"]["kl"] < high["kl"] < low["kl"]
        assert low["bits"] == 1 < low["bits_per_value"] < high["bits_per_value"] < 8
        assert math.isfinite(low["perplexity_change"])
    assert rows["exact"]["top1_agreement"] == 1 and "linear" in Path("kl.svg").read_text()
    # A random model can do no task, and then nothing is recommended.
    assert [each["task"] for each in report["left_out"]] == list(tasks.TASKS) and not report["recommendation"]["flag"]
    assert set(files.data_folder().glob("profiles/*")) == before and not list(files.cache_folder().glob("eval-*"))


def test_a_hybrid_checkpoint_goes_through_the_turns(evaluate):
    shown = evaluate("-p", "auto@2", "--context", 512, model="lfm2").out
    assert "  3 turns" in shown and "'copies' is left out" in shown and "512 tokens of <b>.txt" in shown


def test_there_is_a_row_for_each_weighting_and_each_named_profile(evaluate, zoo, monkeypatch):
    zoo.codec("linear@1")
    monkeypatch.setitem(RECIPES, "linear", RECIPES["linear"]._replace(tokens=1024))
    options = "--bits", 2, "--context", 256, "--facts", 0, "--json"
    rows = evaluate(*options, "--profile", "default", "--weighting", "fisher", "--weighting", "variance").json()["rows"]
    kl = {row["method"]: row["kl"] for row in rows if row["rate"] and not row["turns"]}
    assert list(kl) == [f"linear@2 ({name})" for name in ("default", "fisher", "variance")]
    assert len(set(kl.values())) == 3
    again = evaluate(*options, "--profile", "weighting-fisher").json()["rows"]
    assert {row["method"]: row["kl"] for row in again}["linear@2"] == kl["linear@2 (fisher)"]
    assert "no weighting 'dice'" in evaluate(*options, "--weighting", "dice").error
    assert "None of these rungs" in evaluate("-p", "static@2", "--weighting", "fisher").error


def test_mistakes_are_named(run, evaluate):
    assert "after --" in run("eval", "-m", "model.gguf").error
    assert "Put -- before" in run("eval", "llama-server", "-m", "model.gguf", "-ngl", 99).error
    assert "for a checkpoint" in run("eval", "-p", "linear@1", "--", "llama-server").error
    assert "0.25" in run("eval", "--bits", 9, "--", "llama-server").error
    assert "do not fit the context of 2,048" in evaluate("--context", 2000).error
    assert "no room for the tasks" in evaluate("--context", 64).error
    assert "Put -- before" in run("store", "warm", "<b>.txt", "llama-server", "-m", "model.gguf").error
    Path("<b>.txt").write_text("Too short.")
    assert "Give a longer one" in evaluate().error
