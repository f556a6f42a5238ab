"""Offline training: SFT and DPO, which learn from the responses in the data and sample none."""
