"""`Method.log`. The contract test, which starts two ranks, checks it across them."""

import pytest
import torch

import fieldmark
from fieldmark.engine.logged_values import pop_logged
from tests.support import tiny_net, tiny_task


class Logging(fieldmark.Method):
    def before_epoch(self, epoch):
        self.step = 3 * epoch

    def forward(self, batch):
        logits = self.net(batch.images)
        self.step += 1
        self.log("step", self.step)
        self.log("norm", logits.norm())
        return {"ce": self.ce(logits, batch.labels)}


def test_each_epochs_mean_reaches_the_history_and_the_report_but_not_the_loss(
    photos, tiny, tmp_path
):
    run = fieldmark.train(photos, tmp_path / "a", method=Logging, **tiny["cnn"] | {"report": True})
    plain = fieldmark.train(photos, tmp_path / "b", method="ce", **tiny["cnn"])
    assert [row["logged"]["step"] for row in run.history] == [2, 5]
    assert [row["loss"] for row in run.history] == [row["loss"] for row in plain.history]
    assert "logged" not in plain.history[0]
    assert "Logged: norm" in (run.folder / "report.html").read_text()


def test_a_buffer_is_logged_as_it_was_and_a_nan_as_none():
    method, buffer = Logging(tiny_net(), None, tiny_task()), torch.ones(1)
    method.log("buffer", buffer)
    method.log("buffer", buffer.add_(2))
    method.log("broken", float("nan"))
    assert pop_logged(method, ranks=1) == {"buffer": 2, "broken": None}
    assert pop_logged(method, ranks=1) == {}


@pytest.mark.parametrize(("value", "words"), [(torch.ones(2, 3), r"shape \(2, 3"), ("1", "'1'")])
def test_only_one_number_can_be_logged(value, words):
    with pytest.raises(fieldmark.FieldmarkError, match=f"Logging logs 'x' with {words}"):
        Logging(tiny_net(), None, tiny_task()).log("x", value)
