"""The sample bus on TransferQueue: its processes, and the client through which roles reach them."""
