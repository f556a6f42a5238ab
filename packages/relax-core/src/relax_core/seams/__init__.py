"""The five protocols that the parts of a one-process run and those of a run on Ray both implement."""
