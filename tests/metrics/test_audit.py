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


JOB = ["loader=faulty_job", "genes=300", "where.plate=[plate01,plate03]", "extras=[obs/cell_line]", *QUICK]


@pytest.mark.parametrize(
    ("sampling", "faults"),
    [
        (
            "group_by=plate",
            {
                "wrong_genes": "Wrong values",
                "leak": "Leaked rows: row 2000 is outside `where`, with plate 'plate02'",
                "shifted": "Wrong extras: row",
                "no_extras": "Missing extras: a batch came without obs/cell_line.",
                "mixed": "Mixed groups: a batch holds both 'plate01' and 'plate03' of plate.",
                "short": "Dropped rows",
            },
        ),
        ("balance=cell_line", {"unbalanced": "No balance: 'line", "short": "Wrong length"}),
    ],
)
def test_a_loader_that_does_another_job_than_was_asked_is_invalid(mine, sampling, faults):
    right, *wrong = mine(*JOB, sampling, "-m", f"loader.fault=null,{','.join(faults)}").results
    assert (right["status"], right["dataset"]["n_selected"]) == ("ok", 4000)
    assert right["metrics"]["mixing"] > 0.97
    for result, reason in zip(wrong, faults.values(), strict=True):
        assert (result["status"], result["reason"][: len(reason)]) == ("invalid", reason)


def test_the_result_says_what_was_checked(mine):
    [whole] = mine("loader=faulty", *QUICK).all_ok(1)
    assert whole["audit"]["epochs_checked_for_gaps"] == 1
    assert whole["audit"]["labels_checked"] >= 6000
    assert 0 < whole["audit"]["rows_checked_for_values"] <= 384
    [part] = mine("loader=faulty", *QUICK, "n_samples=10", "batch_size=10").all_ok(1)
    assert part["audit"]["epochs_checked_for_gaps"] == 0


def test_leaving_out_the_labels_earns_a_warning(mine):
    assert "delivered no labels" in mine("loader=faulty", "loader.fault=unlabelled", *QUICK).out
