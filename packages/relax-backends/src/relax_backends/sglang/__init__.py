"""The engine on SGLang, whose servers are separate processes that are spoken to over HTTP."""
