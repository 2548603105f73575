import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sfda_lightning import Outputs, Step
from sfda_lightning.callbacks import MemoryBank
from tests.functional import naive
from tests.methods import tiny


@pytest.mark.parametrize("taught", [False, True])
def test_a_step_overwrites_its_own_rows_with_the_teachers_if_there_is_one(method, taught):
    features, logits = (column.float() for column in naive.blobs(tiny.IMAGES, tiny.CLASSES))
    bank, indices = MemoryBank(), torch.tensor([7, 2, 30])
    bank.refresh(tiny.outputs(features, logits), method)
    student, teacher = (Outputs(indices, features[indices + by], logits[indices + by]) for by in (1, 2))
    bank.before_loss(Step(indices, {"weak": student}, {"weak": teacher} if taught else {}))

    _, features[indices], logits[indices] = teacher if taught else student
    assert_close(bank.features, F.normalize(features))
    assert_close(bank.probabilities, naive.softmax(logits))
