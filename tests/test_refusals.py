"""Bad input is refused at trace time, with the op, the argument and the cause."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.records import RECORDS, TAKE_COMPLEX, WITH_BP, each

# For each argument, values that no op accepts, and what the refusal must say of them.
BAD = {
    "axis": [
        (5, "5 is out of range.*(2; use -2 to 1|segment_ids of rank 1; use -1 to 0)"),
        (-3, "-3 is out of range"),
        (1.0, "integer.*1.0"),
        (True, "integer.*True"),
    ],
    "clip_value": [
        (-1, "0 to inf, got -1"),
        (np.nan, "got nan"),
        (jnp.array(-2.0), "got -2"),
        ([1, 2], r"scalar.*\(2,\)"),
        (None, "NoneType"),
    ],
    "segment_ids": [
        (np.zeros(4), "integers, got float"),
        (np.zeros(4, bool), "integers, got bool"),
        (np.zeros(5, int), r"shape.*\(5,\)"),
    ],
    "source_ids": [(np.zeros(8), "integers, got float")],
    "ids": [(np.zeros(8), "integers, got float")],
    "x_ids": [(np.zeros(8), "integers, got float")],
    "y_ids": [(np.zeros(8, bool), "integers, got bool"), (np.zeros(5, int), r"shape.*\(5,\)")],
    "num_segments": [
        (-1, "got -1"),
        (2**31, r"2\*\*31 - 1, got 2147483648"),
        (2.0, "integer, got 2.0"),
    ],
    "implementation": [("cuda", "'xla' or 'native', got 'cuda'")],
    "keepdims": [("yes", "True or False, got 'yes'")],
    "indices_are_sorted": [(None, "True or False, got None")],
    "exclusive": [(None, "True or False, got None")],
    "reverse": [([1, 0], "True or False")],
    "transpose_a": [(2, "True or False, got 2")],
    "ddof": [(-1, "0 or more, got -1"), (0.5, "integer, got 0.5")],
    "where": [
        (np.ones(3), "booleans or integers, got float"),
        (np.ones(2, bool), r"broadcast.*\(4, 3\), got \(2,\)"),
    ],
    "fill_value": [([1, 2], "scalar|needs reduction")],
    "reduction": [("prod", "'sum'.*got 'prod'")],
    "weights": [(np.ones(3), r"\(8,\).*got \(3,\)"), (np.ones((8, 3)), r"\([28],\).*got \(8, 3\)")],
    "y": [(np.ones((4, 1)), r"\((4, 3|3, 2)\).*\(4, 1\)")],
    "w": [(np.ones(3), r"matrix, got shape \(3,\)")],
    "a": [(np.ones((3, 4, 2)), r"(broadcast.*\(4, 2\)|2 channels of x).*\(3, 4, 2\)")],
    "initial": [(np.ones(3), r"broadcast.*\(4,( 2, 2)?\), got \(3,\)")],
    "delta": [(np.ones(3), r"shape of x, \(4, 3, 2\), got \(3,\)")],
    "c": [(np.ones((4, 3, 1)), r"\(4, 3, 2\), got \(4, 3, 1\)")],
    "return_state": [(None, "True or False, got None")],
}
NOT_NUMBERS = [  # the first is good for the ops that take complex data
    (np.ones(2, np.complex64), "got complex64"),
    (np.array(["a"]), "got <U1"),
    (np.ones(2, jnp.float8_e4m3fn), "got float8"),
    (np.ma.masked_all(2), "masked array"),
]


def calls(record):
    """The op and its bp op, each with good arguments."""
    sample = record.samples[0]
    arguments = {**sample.arrays, **sample.options}
    yield record.name, record.op, arguments
    if record.gradients:
        yield f"{record.name}_bp", record.bp, {**arguments, "grad": record.reference(**arguments)}


def refusal(op, argument, cause):
    return pytest.raises((TypeError, ValueError), match=f"^{op}: .*{argument}.*({cause})")


@each(RECORDS, quick=None)
def test_bad_arguments(record):
    first = next(iter(record.samples[0].arrays))
    for name, function, good in calls(record):
        accepted = record.op.__signature__.parameters
        for argument, cases in [
            (first, NOT_NUMBERS[record in TAKE_COMPLEX :]),
            *(c for c in BAD.items() if c[0] in accepted),
        ]:
            for value, cause in cases:
                with refusal(name, argument, cause):
                    function(**{**good, argument: value})


@each(RECORDS, quick=None)
def test_traced_options(record):
    for name, function, good in calls(record):
        for argument in {"axis", "num_segments", "reverse", "ddof"} & set(
            record.op.__signature__.parameters
        ):
            with refusal(name, argument, "traced.*static_argnames"):
                jax.eval_shape(lambda v, f=function, g=good, a=argument: f(**{**g, a: v}), 1)
        if "num_segments" in good:
            with refusal(name, "num_segments=None", "concrete segment_ids"):
                jax.eval_shape(
                    lambda i, f=function, g=good: f(
                        **{**g, "segment_ids": i, "num_segments": None}
                    ),
                    good["segment_ids"],
                )


@each(RECORDS, quick=None)
def test_arguments_that_do_not_fit_the_signature(record):
    for name, function, good in calls(record):
        signature = re.escape(f"{name}{inspect.signature(function)}")
        with pytest.raises(TypeError, match=f"^{name}: .*keyword argument 'dim'.*{signature}"):
            function(**good, dim=0)
        with pytest.raises(TypeError, match=f"^{name}: missing a required argument"):
            function()
        with pytest.raises(TypeError, match=f"^{name}: too many positional"):
            function(*range(9))


def test_the_rules_of_an_op_cannot_be_replaced():
    with pytest.raises(TypeError, match=r"^cumprod: .*custom_vjp of your own"):
        jaxops.cumprod.defvjp(lambda x: (x, None), lambda _, grad: (grad,))


@each(WITH_BP, quick=None)
def test_bp_refuses_integer_data_and_a_misshapen_grad(record):
    _, (name, bp, good) = calls(record)
    first = record.gradients[0]
    with refusal(name, first, "floating-point.*int32"):
        bp(**{**good, first: good[first].astype(np.int32)})
    with refusal(name, "grad", r"shape of the output.*got \(1, "):
        bp(**{**good, "grad": good["grad"][None]})


@each([r for r in RECORDS if r.keeps_integers or not r.has_kernel], quick=None)
def test_native_never_falls_back(record):
    sample = record.samples[0].astype(np.int32 if record.has_kernel else np.float32)
    with pytest.raises(
        NotImplementedError, match=f"^{record.name}: .*no kernel.*use None or 'xla'"
    ):
        record.op(**sample.arrays, **sample.options, implementation="native")


x, w, b = np.ones((2, 3), "f"), np.ones((3, 4), "f"), np.ones(4, "f")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxops.cumprod(x, (1, -1)), r"cumprod: axis \(1, -1\) has a repeated"),
        (lambda: jaxops.cumprod(1.0, 0), "cumprod: axis 0 .* a scalar has no axis"),
        (lambda: jaxops.cumprod([[1, 2], [3]]), "cumprod: x must be array-like"),
        (lambda: jaxops.cumsum(np.array([2**40])), "cumsum: x holds 1099511627776.*int32"),
        (lambda: jaxops.cumsum([1, 10**30]), f"cumsum: x holds {10**30}.*int64"),
        (lambda: jaxops.segment_sum([1.0], [10**30], 1), "segment_sum: segment_ids holds.*int64"),
        (lambda: jaxops.clip_by_norm(x, 10**400), "clip_by_norm: clip_value must fit a float"),
        (lambda: jaxops.xw_plus_b_bp(x, w, x @ w), r"xw_plus_b_bp: grad is missing.*None, grad"),
        (lambda: jaxops.xw_plus_b(x, w.T, b), r"xw_plus_b: x must have 4 inputs.*\(2, 3\)"),
        (lambda: jaxops.xw_plus_b(x, w, b[None]), r"xw_plus_b: b .*\(4,\), got \(1, 4\)"),
        (lambda: jaxops.xw_plus_b(1.0, w, b), "xw_plus_b: x must be a vector"),
        (lambda: jaxops.xw_plus_b(x[0], w, b, transpose_a=True), "xw_plus_b: x must be a matrix"),
        (lambda: jaxops.xw_plus_b(x, w, b.astype("f2")), "xw_plus_b: .*one dtype.*b float16"),
        (
            lambda: jaxops.xw_plus_b_bp(x, w, b, (x @ w).astype("f2")),
            "xw_plus_b_bp: .*grad float16",
        ),
        (
            lambda: jaxops.segment_max([1], [0], fill_value=-np.inf),
            "segment_max: fill_value.*int32",
        ),
        (
            lambda: jaxops.segment_sum([1.0], np.array([2**40])),
            "segment_sum: num_segments.*largest",
        ),
        (lambda: jaxops.segment_cumsum([1.0], 0), "segment_cumsum: segment_ids.*a scalar"),
        (
            lambda: jaxops.gather_segment_reduce(1.0, [0], [0]),
            "gather_segment_reduce: data.*a scalar",
        ),
        (
            lambda: jaxops.global_norm({"a": [x, "text"]}),
            r"global_norm: tree\['a'\]\[1\] must hold",
        ),
    ],
)
def test_other_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
