from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from fieldmark.data.dataset import Sample, Splits
from fieldmark.data.folds import cross_validation_splits, first_folds


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.sampled_from("ghijk")), min_size=1),
    st.integers(0, 9),
)
def test_folds_are_disjoint_keep_groups_whole_and_train_on_every_class(photos, seed):
    train = tuple(Sample(f"{n}.jpg", label, group=g) for n, (label, g) in enumerate(photos))
    splits = Splits(("a", "b", "c"), train, (Sample("v.jpg", train[0].label, "val"),), ())
    folds = cross_validation_splits(splits, seed)
    assert folds[0] is splits
    assert max(Counter(sample for fold in folds for sample in fold.val).values()) == 1
    for fold in folds:
        assert Counter(fold.train + fold.val) == Counter(splits.train + splits.val)
        assert {s.label for s in fold.train} == {s.label for s in train}
        assert {s.group for s in fold.train} & {s.group for s in fold.val} <= {None}


def test_five_photos_a_class_give_five_even_folds():
    samples = [Sample(f"{c}/{n}.jpg", str(c)) for n in range(5) for c in range(30)]
    folds = cross_validation_splits(Splits((), tuple(samples[30:]), tuple(samples[:30]), ()), 0)
    assert [len({sample.label for sample in fold.val}) for fold in folds] == [30] * 5
    assert [len(first_folds(folds, photos)) for photos in (30, 100, 999)] == [1, 4, 5]
