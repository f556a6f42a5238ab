from collections import Counter

from relax_core.ledger import Ledger, Settlement


def test_ledger_counts_every_prompt_under_a_bounded_number_of_reasons():
    ledger = Ledger()
    for number in range(300):
        reasons = Counter({"dull": 1, f"mean {number}": 1})
        ledger = ledger.after(Settlement(filtered=reasons, failed=reasons))
    for counts in (ledger.filtered, ledger.failed):
        assert (len(counts), counts["dull"], counts["other"], sum(counts.values())) == (101, 300, 201, 600)
