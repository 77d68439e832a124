"""The HTML report of arbitrary searches."""

from hypothesis import given
from hypothesis import strategies as st

from sweep.reporting.page_builder import render_html_report
from tests.helpers.synthetic_results import create_search_result, create_sweep_summary, create_trial

PARAM_VALUES = st.one_of(
    st.none(), st.floats(-1e308, 1e308), st.integers(-(2**62), 2**62), st.booleans(), st.text()
)
TRIALS = st.builds(
    lambda params, losses, state, label: create_trial(params, *losses, state=state, label=label),
    st.dictionaries(st.sampled_from(["x", "rank", "c/x"]), PARAM_VALUES),
    st.lists(st.floats(-1e308, 1e308), min_size=1, max_size=3),
    st.sampled_from(["complete", "complete", "paused", "pruned", "failed", "running"]),
    st.sampled_from([None, None, None, "default"]),
)


@given(st.lists(TRIALS, max_size=14), st.sampled_from(["finished", "running", "stopped: x"]))
def test_report_of_any_search_has_three_summary_sentences_and_valid_json(trials, state):
    html = render_html_report(create_sweep_summary(create_search_result(trials), state))
    body = html.partition("<noscript>")[0]
    summary = body.partition('class="summary')[2].partition("</div>")[0]
    assert summary.count(".</p>") == 3 and "Infinity" not in body and ": NaN" not in body
