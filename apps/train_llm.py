"""RL post-training for language models. With no arguments it runs the quickstart."""

from relax_app.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
