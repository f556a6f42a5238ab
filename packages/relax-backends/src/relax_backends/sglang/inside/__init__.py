"""What runs in SGLang's interpreter, where this package is not installed. It imports nothing of ours."""
