"""SGLang imports one name from vLLM on every device, and never calls it on a CPU."""
