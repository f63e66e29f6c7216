import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samplewise as sw


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        ("500 steps", 500, "steps"),
        ("1 step", 1, "steps"),
        ("2.5 Epochs", 2.5, "epochs"),
        ("100k samples", 1e5, "samples"),
        ("1e3 examples", 1000, "examples"),
        ("10M samples", 1e7, "samples"),
        ("3epochs", 3, "epochs"),
        (" 15 min ", 900, "seconds"),
        ("3\N{NO-BREAK SPACE}epochs", 3, "epochs"),
        ("15Min", 900, "seconds"),
        ("2h", 7200, "seconds"),
        ("30 s", 30, "seconds"),
    ],
)
def test_spans(text, amount, unit):
    assert sw.Span.parse(text) == sw.Span(amount, unit)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("10", "no unit"),
        ("10 epoks", "did you mean 'epochs'"),
        ("-1 steps", "not a span"),
        ("1,5 epochs", "not a span"),
        ("1e999 steps", "too large"),
        ("1e308 h", "too large"),
        ("1e-320 steps", "too small"),
        ("10m samples", "not a span"),
    ],
)
def test_bad_spans(text, message):
    with pytest.raises(sw.UserError, match=message):
        sw.Span.parse(text)


@settings(derandomize=True, database=None, max_examples=500)
@given(
    st.text("0123456789.ekM_ -+", max_size=6) | st.floats().map(str) | st.text(max_size=4),
    st.sampled_from(["", " steps", "min", " s", " h", "G samples", "x"]),
)
def test_any_text_is_a_span_or_a_clear_error(amount, unit):
    try:
        span = sw.Span.parse(amount + unit)
    except sw.UserError as error:
        assert repr(amount + unit) in str(error)
    else:
        assert 0 <= span.amount < math.inf
        assert span.unit == "seconds" or sw.Span.parse(str(span)).amount == pytest.approx(span.amount)
        assert span.unit == "seconds" or not span.amount or span.periods(sw.Clock(10**12, 1, 10**15, 1.0)) >= 0
