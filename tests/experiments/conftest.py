import pytest

from fieldmark.training.job import TrainingJob


@pytest.fixture
def trainings(monkeypatch):
    """The explicit settings of every run that is asked for, even if it is then found finished."""
    seen, run = [], TrainingJob.run
    monkeypatch.setattr(
        TrainingJob, "run", lambda job: seen.append(job.config.explicit) or run(job)
    )
    return seen
