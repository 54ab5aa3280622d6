import pytest

from support import QUICK


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("repeat", "Repeated rows"),
        ("drop", "Dropped rows"),
        ("value", "Wrong values"),
        ("value_midway", "Wrong values"),
        ("labels", "Wrong labels"),
        ("genes", "Swapped genes"),
        ("numbers", "Wrong row numbers"),
        ("width", "Wrong genes"),
    ],
)
def test_a_loader_that_delivers_wrong_rows_is_invalid(mine, fault, reason):
    outcome = mine("loader=faulty", f"loader.fault={fault}", *QUICK)
    assert (outcome.statuses, outcome.status) == (["invalid"], 1)
    assert outcome.results[0]["reason"].startswith(reason)
    assert not outcome.results[0]["metrics"]


def test_the_result_says_what_was_checked(mine):
    [whole] = mine("loader=faulty", *QUICK).all_ok(1)
    assert whole["audit"]["epochs_checked_for_gaps"] == 1
    assert whole["audit"]["labels_checked"] >= 6000
    assert 0 < whole["audit"]["rows_checked_for_values"] <= 384
    [part] = mine("loader=faulty", *QUICK, "n_samples=10", "batch_size=10").all_ok(1)
    assert part["audit"]["epochs_checked_for_gaps"] == 0


def test_leaving_out_the_labels_earns_a_warning(mine):
    assert "delivered no labels" in mine("loader=faulty", "loader.fault=unlabelled", *QUICK).out
