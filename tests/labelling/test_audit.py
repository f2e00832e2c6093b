"""Audits on a store alone. Photo n is of the class "a" if n is odd, and otherwise of "b"."""

from contextlib import closing

import numpy as np
import pytest

from fieldmark import FieldmarkError
from fieldmark.evaluation.confidence_sequence import delta_of_audit, max_wrong
from fieldmark.labelling.audit import Audits
from fieldmark.labelling.database import LabelDatabase
from fieldmark.labelling.learner import NONE
from fieldmark.labelling.store import SKIPPED, Store
from tests.evaluation.test_confidence_sequence import drawn

SIZE = 1000


class Sitting:
    def __init__(self, database):
        self.store, self.ids = Store(database), np.arange(1, SIZE + 1)
        self.store.add_classes(["a", "b"])
        self.guesses, self.confidences = 2 - self.ids % 2, np.ones(SIZE, np.float32)
        self.reopen()

    def reopen(self):
        self.store = Store(self.store.database)
        self.audits = Audits(self.store, lambda: self.ids, seed=0)

    def audit(self, count, max_error=None):
        if not self.audits.continues(max_error, len(self.guesses)):
            rest = self.ids, self.guesses[self.ids - 1], self.confidences[self.ids - 1]
            self.audits.start(*rest, max_error, len(self.guesses))
        return self.audits.draw(count)

    def answer(self, ids, value=None):
        answers = {int(n): value or "ba"[n % 2] for n in ids}
        return self.store.answer(answers, "assign", self.store.history.find)

    def choose(self, count):
        free = (n for n in self.ids if n not in self.store.answers)
        waiting = self.audits.waiting()
        return self.answer([n for n in free if n not in waiting][:count])

    @property
    def result(self):
        return self.audits.result()


@pytest.fixture
def sitting(tmp_path):
    with closing(LabelDatabase(tmp_path)) as database:
        yield Sitting(database)


def flawless(count, size, number):
    rest = size - count
    return max_wrong(drawn([False] * count, size), rest, delta_of_audit(number)) / rest


def test_an_audit_goes_on_over_calls_and_restarts_until_it_passes(sitting):
    assert sitting.result is None
    first = sitting.audit(100, 0.02)
    assert sitting.audit(100, 0.02) == first != sorted(first)
    assert sitting.audits.waiting() == set(first)
    assert "no bound" in str(sitting.result)
    sitting.answer(first)
    before = sitting.result
    assert not before.passed
    sitting.reopen()
    assert sitting.result == before
    sitting.answer(more := sitting.audit(before.needed, 0.02))
    result, count = sitting.result, 100 + len(more)
    assert (result.answered, result.accepted, result.passed) == (count, SIZE - count, True)
    assert result.error == flawless(count, SIZE, 1)
    assert f"the other {SIZE - count} can be accepted with at most " in str(result)
    assert sitting.audits.random() == {*first, *more}


def test_only_answers_before_the_first_gap_count_and_undo_reopens_one(sitting):
    ids = sitting.audit(30)
    sitting.answer(ids[:10] + ids[11:])
    assert (sitting.result.answered, sitting.audits.random()) == (10, set(ids[:10]))
    step = sitting.answer(ids[10:11])
    assert sitting.result.answered == 30
    sitting.store.undo(step)
    assert (sitting.result.answered, sitting.audit(1)) == (10, ids[10:11])


def test_skipped_vanished_and_none_of_these_count_as_wrong(sitting):
    ids = sitting.audit(20)
    skip = sitting.answer(ids[:1], SKIPPED)
    sitting.answer(ids[1:2], NONE)
    sitting.ids = sitting.ids[sitting.ids != ids[2]]
    sitting.answer(ids[3:])
    assert (sitting.result.answered, sitting.result.wrong) == (20, 3)
    assert sitting.result.accepted == SIZE - 20
    sitting.answer(ids[:1])  # with its guess on show
    assert sitting.result.wrong == 3
    sitting.store.undo(skip)
    assert sitting.result.wrong == 2


def test_the_result_follows_corrections_renames_and_merges(sitting):
    ids = sitting.audit(40)
    sitting.answer(ids, "a")
    of_b = [n for n in ids if n % 2 == 0]
    sitting.answer(of_b[:1])
    sitting.store.rename("a", "c")
    assert sitting.result.wrong == len(of_b) - 1
    step = sitting.store.merge("b", "c")
    assert sitting.result.wrong == 0
    assert set(sitting.audits.accepted(0.2)[0].values()) == {1}
    sitting.store.undo(step)
    assert sitting.result.wrong == len(of_b) - 1


def test_chosen_labels_never_count_and_the_number_of_wrong_guesses_stays_bounded(sitting):
    sitting.answer(sitting.audit(100))
    before = sitting.result
    sitting.choose(450)
    after = sitting.result
    assert (after.answered, after.accepted) == (100, 450)
    assert after.error == pytest.approx(2 * before.error)
    wrong = [n for n in sitting.audits.accepted(1)[0] if n % 2 == 0][:5]
    sitting.answer(wrong, "a")
    assert round(sitting.result.error * 445) == round(after.error * 450) - 5


def test_photos_labelled_between_draws_leave_the_pool_uncounted(sitting):
    sitting.answer(first := sitting.audit(50))
    sitting.choose(20)
    sitting.answer(more := sitting.audit(50))
    assert (sitting.result.answered, sitting.audits.random()) == (100, {*first, *more})
    draws = drawn([False] * 100, SIZE)
    draws.pool_sizes[50:] -= 20
    assert sitting.result.error == max_wrong(draws, 880, delta_of_audit(1)) / 880


def test_each_answered_audit_gets_a_smaller_share_of_delta(sitting):
    sitting.audit(10, 0.05)  # never answered, so it is free
    sitting.answer(sitting.audit(100))
    assert sitting.result.error == flawless(100, SIZE, 1)
    sitting.choose(100)
    sitting.store.undo(sitting.answer(sitting.audit(1)))
    assert sitting.result.accepted == 800
    sitting.reopen()
    sitting.answer(sitting.audit(100, 0.05))
    assert sitting.result.error == flawless(100, 800, 3)


def test_an_earlier_audit_still_serves_but_its_waiting_photos_never_count(sitting):
    ids = sitting.audit(200)
    sitting.answer(ids[:150])
    sitting.audit(0, 0.01)
    sitting.answer(ids[150:])
    guesses, result = sitting.audits.accepted(0.05)
    assert (result.answered, len(guesses), sitting.audits.random()) == (150, 800, set(ids[:150]))
    assert sitting.audits.accepted(0.001) == ({}, None)


def test_a_goal_covers_only_sure_guesses_and_is_no_random_sample_of_all(sitting):
    sitting.confidences[600:] = 0.2
    rest = sitting.ids, sitting.guesses, sitting.confidences
    plan = sitting.audits.plan(*rest, 0.05)
    sitting.answer(ids := sitting.audit(plan.answers, 0.05))
    assert 600 <= plan.accepted < 620
    assert max(ids) <= plan.accepted == sitting.result.accepted + len(ids)
    assert (sitting.result.passed, sitting.audits.random()) == (True, set())
    sitting.confidences[:] = 0.5
    assert not sitting.audits.plan(*rest, 0.05).worthwhile
    with pytest.raises(FieldmarkError, match="No guess is sure enough"):
        sitting.audit(10, 0.01)


def test_a_hopeless_audit_gives_way_after_any_other_label(sitting):
    sitting.answer(sitting.audit(40, 0.02), "a")
    assert (sitting.result.hopeless, sitting.result.needed) == (True, None)
    assert sitting.audits.continues(0.02, SIZE)
    sitting.choose(1)
    assert not sitting.audits.continues(0.02, SIZE)


def test_new_photos_are_not_covered_until_a_new_audit(sitting):
    sitting.answer(sitting.audit(50))
    sitting.ids = np.arange(1, 2 * SIZE)
    assert sitting.result.accepted == SIZE - 50
    assert sitting.audits.continues(None, None)  # while they are being encoded
    assert not sitting.audits.continues(None, 2 * SIZE)


def test_without_guesses_it_draws_a_sample_and_claims_nothing(sitting):
    sitting.guesses[:] = -1
    sitting.answer(ids := sitting.audit(30))
    assert (sitting.result.accepted, sitting.result.error) == (0, 1)
    assert sitting.audits.random() == set(ids)
    sitting.guesses = 2 - sitting.ids % 2
    sitting.answer(sitting.audit(100, 0.05))
    assert sitting.result.error == flawless(100, SIZE - 30, 1)
