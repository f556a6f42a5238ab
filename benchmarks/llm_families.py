"""Whole training steps of other model families beside TRL's GRPOTrainer: uv run benchmarks/llm_families.py

This is llm_step.py's `short` workload, on models of about 100M parameters with random weights and SmolLM2's tokenizer.
Each keeps its family's pattern of layers, head sizes, window and number of experts, and is narrower or shallower.
`other` is GPT-2, which takes the plain path.
"""

import json
from statistics import median
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from llm_peers import PEERS, USUAL_PEER
from llm_step import FIRST_MICRO_BATCH, SHORT, compare, show_header
from llm_workloads import SMALL_MODEL, Setup, alone, parser_with_device

FAMILIES = {
    # Qwen3.5-0.8B at half its width. Three layers in four are Gated DeltaNet.
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "tie_word_embeddings": True,
    },
    # Gemma 3 270M at two thirds of its depth. Five layers in six have the window.
    "gemma3": {
        "model_type": "gemma3_text",
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 12,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    # gpt-oss-20b at a ninth of its width. Every other layer has the window, and all have sinks.
    "gpt_oss": {
        "model_type": "gpt_oss",
        "hidden_size": 320,
        "intermediate_size": 320,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "sliding_window": 128,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "router_aux_loss_coef": 0.0,
    },
    # The smallest GPT-2. We never use dropout, so the peer is spared it too.
    "other": {"model_type": "gpt2", "embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0},
}


def save_model(folder: str, family: str) -> int:
    """Returns how many parameters it has."""
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    special = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    torch.manual_seed(0)
    config = AutoConfig.for_model(**FAMILIES[family], vocab_size=len(tokenizer), **special)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def main() -> None:
    parser = parser_with_device(__doc__)
    parser.add_argument("--only", nargs="+", choices=FAMILIES)
    parser.add_argument("--peer", choices=PEERS, default=USUAL_PEER)
    args = parser.parse_args()

    show_header()
    ratios, summary = {}, []
    for family in dict.fromkeys(args.only or FAMILIES):
        with TemporaryDirectory() as folder:
            parameters = alone(save_model, folder, family)
            setup = Setup(folder, args.device, args.settings)
            ours, theirs = compare(family, args.peer, setup, SHORT, None, FIRST_MICRO_BATCH["short"])
        seconds, gap = median(trial.seconds for trial in ours), max(trial.log_prob_gap for trial in ours)
        ratios[family] = round(theirs.seconds / seconds, 2)
        summary.append(f"{family:<15}{parameters / 1e6:>13.0f}{seconds:>9.2f}{theirs.seconds:>9.2f}{gap:>14.1e}")
    print(f"\n{'workload':<15}{'M parameters':>13}{'ours':>9}{args.peer:>9}{'log-prob gap':>14}", *summary, sep="\n")
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
