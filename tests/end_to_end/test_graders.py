"""What a run shows of its grader."""

from pathlib import Path

from end_to_end.jobs import column
from runkit import read_samples

CHECKS = """
async def reward(sample):
    return {"score": sample.trajectory_id, "executes": 1, "response_length": 3, "why": "fine"}
"""


def test_graders_log_extra_keys_and_warn_of_missing_answers(job, caplog):
    Path("rows.jsonl").write_text('{"input": "ab", "label": ["B"]}\n')
    Path("checks.py").write_text(CHECKS)
    parts = '[{"name":"pick","rm_type":"multiple_choice"},{"name":"own","custom_rm_path":"checks.py:reward"}]'
    job.run(f"--prompt-data rows.jsonl --eval-prompt-data held rows.jsonl --reward-parts {parts} --save run")

    for prefix in ("rollout", "eval/held"):
        assert set(column("run", f"{prefix}/reward/own/executes").values()) == {1}
        assert set(column("run", f"{prefix}/no_answer").values()) == {1}
    assert read_samples("run", 1)[0]["reward_extras"] == {
        "own/executes": 1,
        "own/response_length": 3,
        "own/why": "fine",
    }
    warnings = [message for message in caplog.messages if "It looks for <answer>...</answer>" in message]
    assert [message.partition(":")[0] for message in warnings[:2]] == ["Evaluation 'held'", "Training"]
    assert len(warnings) == 3
    assert repr(read_samples("run", 2)[0]["response"]) in warnings[2]
    assert "found no answer in 100%" in Path("run/report.html").read_text()
