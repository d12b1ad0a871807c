import re

import numpy as np
import pytest

from jaxops._demo import digits
from tests.helpers import run_python

MAIN = "import runpy; runpy.run_module('jaxops', run_name='__main__', alter_sys=True)"


def test_the_data_is_whole_and_split_in_two():
    training, held_out = digits.load()
    assert (len(training.labels), len(held_out.labels)) == (1400, 397)
    assert len(training.image) + len(held_out.image) == 58_736
    assert np.unique(np.concatenate([training.ink, held_out.ink]), axis=0).shape == (1797, 8, 8)


@pytest.mark.full
def test_a_short_run_learns():
    output = run_python(MAIN, "--steps", 30, XLA_FLAGS="", JAX_NUM_CPU_DEVICES="1")
    assert "Native kernels: loaded" in output
    assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) > 80
    assert len(re.findall(r"Step time.* ms", output)) == 2


@pytest.mark.slow
def test_help_and_a_bad_flag():
    assert "--steps" in run_python(MAIN, "--help")
    with pytest.raises(AssertionError, match="--steps: must be a whole number"):
        run_python(MAIN, "--steps", "-3")
