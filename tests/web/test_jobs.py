import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fieldmark
from fieldmark import FieldmarkError
from fieldmark.progress import logger
from fieldmark.web.jobs import Jobs
from tests.photo_sets import weights_of


class Paused(Jobs):
    """Calls `meanwhile` from another thread at each epoch's end, and waits for it."""

    def on_epoch_end(self, row):
        other = threading.Thread(target=self.meanwhile)
        other.start()
        other.join()


def finish(jobs):
    jobs._thread.join()
    return jobs.state()


def test_labelling_goes_on_during_a_training_that_is_cancelled_and_resumed(photos, tiny, tmp_path):
    backbone = {key: tiny["cnn"][key] for key in ("backbone", "architecture", "size")}
    settings = {"method": "ce", "epochs": 3, "batch_size": 8, "report": False}
    with (
        fieldmark.Labelling(photos, tmp_path / "labels", **backbone) as labelling,
        closing(Paused(labelling)) as jobs,
    ):
        labelling.assign({path: path.parent.name for path in photos.glob("train/*/*")})
        labelling.wait()
        alone = labelling.train(tmp_path / "alone", **settings)
        suggested, seen = labelling.suggest(9), []

        def label():
            random_state = torch.get_rng_state()
            labelling.undo(labelling.assign({suggested[0]: "red"}))
            seen.append((labelling.suggest(9), torch.equal(random_state, torch.get_rng_state())))
            if len(seen) == 1:
                jobs.cancel()

        jobs.meanwhile = label
        jobs.start("train", out=tmp_path / "run", **settings)
        assert finish(jobs)["state"] == "cancelled"
        jobs.start("train", out=tmp_path / "run", **settings)
        assert finish(jobs)["message"] == f"The model is in {tmp_path / 'run'}."
        assert len(seen) == len(alone.history)  # no epoch was repeated
        assert seen == [(suggested, True)] * len(seen)
        torch.testing.assert_close(weights_of(fieldmark.Run(tmp_path / "run")), weights_of(alone))

        jobs.start("sort", out=tmp_path / "sorted")
        assert finish(jobs)["state"] == "done"
        assert len(list(Path(tmp_path, "sorted").rglob("*.png"))) == 30


def test_one_job_runs_at_a_time_and_closing_stops_it():
    started = threading.Event()

    def endless(callback):
        logger.warning("Note: from the job.")
        while True:
            callback.on_progress("Copying", 3, 9)
            started.set()

    with closing(Jobs(SimpleNamespace(sort=endless))) as jobs:
        assert jobs.state()["state"] == "idle"
        jobs.start("sort")
        started.wait()
        logger.warning("Note: from elsewhere.")
        progress = {"state": "running", "description": "Copying", "done": 3, "total": 9}
        assert jobs.state().items() >= progress.items()
        with pytest.raises(FieldmarkError, match="sort is still running"):
            jobs.start("train")
    assert (jobs.state()["state"], jobs.state()["notes"]) == ("cancelled", ["Note: from the job."])


@pytest.mark.parametrize(
    "error", [FieldmarkError("Label more."), OSError("Full."), KeyError("bug")]
)
def test_a_job_that_fails_says_why_and_can_be_started_again(error):
    def failing(callback):
        raise error

    jobs = Jobs(SimpleNamespace(train=failing))
    for _ in range(2):
        jobs.start("train")
        assert finish(jobs)["state"] == "failed"
        assert str(error) in jobs.state()["message"]
