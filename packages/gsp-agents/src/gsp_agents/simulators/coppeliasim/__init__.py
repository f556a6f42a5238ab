"""The transport task in CoppeliaSim."""
