"""RL post-training for language models. With no arguments it runs the quickstart."""

from relax_gsp import train_llm

if __name__ == "__main__":
    raise SystemExit(train_llm())
