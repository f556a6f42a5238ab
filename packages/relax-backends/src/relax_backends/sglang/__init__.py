"""The SGLang engine. Its servers are separate processes, which it calls over HTTP."""
