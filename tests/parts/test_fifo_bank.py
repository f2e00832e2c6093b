from collections import deque
from itertools import count, islice

import torch
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.parts.fifo_bank import FifoBank


@given(size=st.integers(1, 7), pushes=st.lists(st.integers(1, 10), max_size=6))
def test_the_bank_holds_what_a_deque_holds(size, pushes):
    serials = count()
    bank, model = FifoBank(size, 2), deque(maxlen=size)
    for write, length in [(bank.fill, size), *((bank.push, length) for length in pushes)]:
        labels = torch.tensor(list(islice(serials, length)))
        write(torch.stack([labels, -labels], 1).float().requires_grad_(), labels)
        model.extend(labels.tolist())
        assert bank.labels.roll(-int(bank.oldest)).tolist() == list(model)
        assert torch.equal(bank.rows, torch.stack([bank.labels, -bank.labels], 1).float())
        assert not bank.rows.requires_grad
