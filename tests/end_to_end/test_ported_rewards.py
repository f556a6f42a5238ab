import json
from pathlib import Path

import pyarrow
import pyarrow.parquet

from end_to_end.jobs import column

PORTED = """
async def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(data_source) + int(ground_truth) + extra_info["index"]}

async def progress(completions, ability, trainer_state, **kwargs):
    assert [completion[0]["role"] for completion in completions] == ["assistant"] * len(ability)
    return [trainer_state.global_step / trainer_state.max_steps] * len(completions)
"""


def test_ported_rewards_train_on_a_verl_file_with_no_key_flags(job):
    row = {
        "data_source": "own",
        "prompt": [{"role": "user", "content": "ab"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": "020"},
        "extra_info": {"index": 100},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "train.parquet")
    Path("ported.py").write_text(PORTED)
    parts = [{"name": name, "custom_rm_path": f"ported.py:{name}"} for name in ("compute_score", "progress")]
    job.run(f"--prompt-data train.parquet --reward-parts {json.dumps(parts, separators=',:')} --save run")
    assert column("run", "rollout/reward") == {1: 123, 2: 123.5}
